"""Pick each question's likeliest answer. Usage: python examples/evaluate.py [ENGINE]"""

import sys

from trtgen import Generator

QUESTIONS = {  # the first answer is the right one
    "Monday, Tuesday, Wednesday,": [" Thursday", " Sunday", " next week"],
    "The President of the United": [" States", " Kingdom of Spain"],
}

engine = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
right = 0
with Generator(engine) as generator:
    for question, answers in QUESTIONS.items():
        texts, start = [question + answer for answer in answers], len(generator.encode(question))
        results = generator.generate(texts, prompt_logprobs=0, max_new_tokens=0)
        likelihoods = [sum(result.prompt_logprobs[start:]) for result in results]
        right += likelihoods[0] == max(likelihoods)
print(f"{right} of {len(QUESTIONS)} right")
