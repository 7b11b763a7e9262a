"""Stream several prompts at once with asyncio. They share one batch."""

import asyncio
import sys

from trtgen import Generator


async def complete(generator: Generator, prompt: str) -> str:
    return "".join([chunk.text async for chunk in generator.astream(prompt, max_new_tokens=6)])


async def main() -> None:
    with Generator(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2") as generator:
        tasks = (complete(generator, prompt) for prompt in ("A B C D", "1, 2, 3, 4,"))
        print(*await asyncio.gather(*tasks), sep="\n")


asyncio.run(main())
