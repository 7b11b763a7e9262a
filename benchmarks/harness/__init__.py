"""What the benchmarks share: models, traffic, conditions, processes and tables.

vLLM's interpreter need not have trtgen, so `models`, `traffic`, `scenarios` and `worker` must not
import it.
"""

from typing import Any

Row = dict[str, Any]
