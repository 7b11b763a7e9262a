"""What the benchmarks share: models, traffic, conditions, processes and tables.

The baseline and vLLM run without this checkout's trtgen, so `models`, `steps`, `traffic`,
`scenarios` and `worker` must not import it.
"""

from typing import Any

Row = dict[str, Any]
