"""Where the engine folders of earlier releases lie."""

from pathlib import Path

FORMAT_1 = Path(__file__).parent / "format1"
