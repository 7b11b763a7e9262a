"""Pick each question's likeliest answer. Usage: python examples/evaluate.py [ENGINE]"""

import sys

from trtgen import Generator

QUESTIONS = {  # The first answer is the right one.
    "Monday, Tuesday, Wednesday,": [" Thursday", " Sunday", " next week"],
    "The President of the United": [" States", " Kingdom of Spain"],
}

engine = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
num_right = 0
with Generator(engine) as generator:
    for question, answers in QUESTIONS.items():
        texts = [question + answer for answer in answers]
        answer_start = len(generator.encode(question))
        results = generator.generate(texts, prompt_logprobs=0, max_new_tokens=0)
        likelihoods = [sum(result.prompt_logprobs[answer_start:]) for result in results]
        num_right += likelihoods[0] == max(likelihoods)
print(f"{num_right} of {len(QUESTIONS)} right")
