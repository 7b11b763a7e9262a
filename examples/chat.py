"""Stream an answer from a chat model. Usage: python examples/chat.py [ENGINE]"""

import sys

from trtgen import Generator

engine = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with Generator(engine) as generator:
    for chunk in generator.stream([{"role": "user", "content": "Hi"}], max_new_tokens=40):
        print(chunk.text, end="", flush=True)
    print()
