"""Mark the part of a program that nsys should record. Usage:

nsys profile --trace=cuda,nvtx --cuda-graph-trace=node --capture-range=nvtx --nvtx-capture=request \
    --env-var=NSYS_NVTX_PROFILER_REGISTER_ONLY=0 python examples/nvtx_ranges.py [ENGINE]
"""

import sys

import nvtx

from trtgen import Generator

with Generator(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2") as generator:
    with nvtx.annotate("request"):
        result = generator.generate("A B C D", max_new_tokens=6)
    print(result)
