"""What the benchmarks share: models, traffic, conditions, processes and tables.

vLLM's interpreter need not have trtgen. So `peer_process`, `worker` and the modules that they
import must not import trtgen at their top.
"""

from typing import Any

Row = dict[str, Any]
