"""Saved rows of the benchmarks, looked up by model, case and peer."""

from collections import defaultdict
from statistics import median

from harness import Row

MAIN_MODELS = ("gpt2", "llama-1b", "llama-8b")


class Figures:
    """The rows of one machine. A later row replaces an earlier one, and seeds give their median."""

    def __init__(self, rows: list[Row]) -> None:
        self._by_seed: dict[tuple[str, str, str], dict[int | None, Row]] = defaultdict(dict)
        for row in rows:
            if row.get("peer") in ("trtgen", "vllm", "baseline"):
                self._by_seed[row["model"], case_of(row), row["peer"]][row.get("seed")] = row

    @property
    def rows(self) -> list[Row]:
        return [row for by_seed in self._by_seed.values() for row in by_seed.values()]

    @property
    def cases(self) -> list[tuple[str, str]]:
        """Return each model and case that trtgen ran, with the main models first."""

        def rank(model: str) -> tuple[int, str]:
            return MAIN_MODELS.index(model) if model in MAIN_MODELS else len(MAIN_MODELS), model

        cases = [(model, case) for model, case, peer in self._by_seed if peer == "trtgen"]
        return sorted(cases, key=lambda each: rank(each[0]))

    def get(self, model: str, case: str, metric: str, peer: str = "trtgen") -> float | None:
        rows = self._by_seed.get((model, case, peer), {}).values()
        values = [row[metric] for row in rows if metric in row]
        return median(values) if values else None


def case_of(row: Row) -> str:
    """Name the case of a row from any of the page's parts."""
    return f"{row['start']} start" if "start" in row else row.get("case", "load")
