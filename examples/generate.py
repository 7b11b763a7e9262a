"""One prompt, a batch, and sampling. Usage: python examples/generate.py [ENGINE]"""

import sys

from trtgen import Generator

with Generator(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2") as generator:
    print(generator.generate("A B C D", max_new_tokens=6))

    for result in generator.generate(["1, 2, 3, 4,", "Monday, Tuesday,"], max_new_tokens=8):
        print(result.text, f"({result.finish_reason})")

    print(generator.generate("The harbour", max_new_tokens=20, temperature=0.8, top_p=0.9, seed=1))
