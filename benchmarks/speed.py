"""How fast is a step? Compares trtgen with a baseline, PyTorch, ONNX Runtime and transformers."""

import argparse
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from trtgen import host

from harness import Row
from harness.checkpoints import SHAPES, WORK
from harness.command import Command
from harness.machine import gpu_mib
from harness.models import Model
from harness.report import Report, Table
from harness.steps import STEPS, Case, Outcome, Setup
from harness.worker import Failed, Python, Worker

REFERENCE = "transformers"  # for the logits
# In the order of timing. The first four fill the GPU while they prepare, and the others only then.
PEERS = {
    "trtgen": "peers.ours:Trtgen",
    "baseline": "peers.ours:Baseline",
    "trtgen-int8": "peers.ours:Int8",
    "transformers-static": "peers.hugging_face:Static",
    "torch-compiled": "peers.torch_decoder:CompiledTorch",
    "onnxruntime": "peers.ort_decoder:OnnxRuntime",
    REFERENCE: "peers.hugging_face:Eager",
    "floor": "peers.floor:Floor",
}
CASES = ["1@200", "8@200", "32@200", "1@2000", "32@2000", "1@30000"]
STATIC_LIMIT, WITHOUT_LIMIT = 4096, (REFERENCE, "trtgen", "trtgen-int8", "floor")
TOLERANCE, COMPARED = 0.1, 20  # a wrong model is off by 1 or more
INT8_TOLERANCE = 0.3  # many layers of random weights magnify its rounding
TABLE = Table("Steps, in ms", ("model", "batch", "position", "peer"), compared=("step",))
LOGITS = Table(f"The error of the logits against {REFERENCE}", TABLE.keys)


def parse_case(text: str) -> Case:
    case = Case(*map(int, text.split("@")))
    if case.batch < 1 or case.position < STEPS:
        raise argparse.ArgumentTypeError(f"a batch is 1 or more, and a position {STEPS} or more")
    return case


def cases_for(name: str, model: Model, cases: list[Case]) -> list[Case]:
    """A position that does not fit is halved, and if that is not enough, left out."""
    last = model.positions - STEPS // 2
    halved = (c._replace(position=c.position // 2) if c.position > last else c for c in cases)
    last = last if name in WITHOUT_LIMIT else min(last, STATIC_LIMIT)
    fitting = [case for case in halved if case.position <= last]
    return fitting[:1] if name == "transformers-static" else fitting  # it compiles each for long


def disagreement(logprobs: NDArray | dict[int, float], reference: NDArray) -> float:
    """The error in the best tokens' log-probabilities, over the spread of the logits."""
    if not isinstance(logprobs, dict):
        logprobs = {token: logprobs[token] for token in np.argsort(-logprobs)[:COMPARED]}
    errors = np.array(list(logprobs.values())) - reference[list(logprobs)]
    return float(np.sqrt(np.mean(errors**2)) / reference.std())


def summarize(name: str, case: Case, outcome: Outcome) -> Row:
    p50, p99 = np.percentile(outcome.steps, [50, 99]).tolist()
    streams = case.batch == 1 and PEERS[name].startswith("peers.ours")
    return {"step": p50 * 1e3, "p99/p50": p99 / p50 if streams else None}


def verdict(name: str, outcome: Outcome, reference: Outcome) -> Row:
    error = disagreement(outcome.logprobs, reference.logprobs)
    if error <= (INT8_TOLERANCE if name == "trtgen-int8" else TOLERANCE):
        return {"logit error": error}
    return {"error": f"Its logits are off by {error:.2g}, so its time does not count."}


def run(
    model: Model, peers: dict[str, Python], arguments: argparse.Namespace, report: Report
) -> None:
    """All peers prepare side by side. Then one at a time is timed while the others sleep."""

    def add(table: Table, name: str, case: Case | None, row: Row) -> None:
        place = case._asdict() if case else dict.fromkeys(Case._fields, "all")
        report.add(table, {"model": model.name, "peer": name} | place | row)

    with ExitStack() as stack:
        workers, outcomes = {}, {}
        for name in (name for name in PEERS if name in peers):
            if cases := cases_for(name, model, arguments.cases):
                setup = Setup(model, cases, arguments.seconds, WORK / "baseline")
                builders = {"TRTGEN_BUILDERS": str(arguments.builders)}
                python = peers[name]._replace(variables=builders if name == "baseline" else {})
                workers[name] = stack.enter_context(Worker(PEERS[name], setup, python=python))
        for name in list(workers):
            try:
                workers[name].wait()
            except Failed as error:
                del workers[name]
                add(TABLE, name, None, {"error": str(error)})
        for name, worker in workers.items():
            try:
                for case in cases_for(name, model, arguments.cases):
                    outcomes[name, case] = outcome = worker.call("run", case)
                    memory = gpu_mib(worker.process.pid) if name != "floor" else None
                    add(TABLE, name, case, summarize(name, case, outcome) | {"GPU MiB": memory})
            except Failed as error:
                add(TABLE, name, case, {"error": str(error)})
            worker.close()
    for (name, case), outcome in outcomes.items():
        if name not in (REFERENCE, "floor") and (reference := outcomes.get((REFERENCE, case))):
            add(LOGITS, name, case, verdict(name, outcome, reference))


def main() -> None:
    command = Command(__doc__, ["gpt2", *SHAPES])
    command.add_peers(PEERS)
    cases = list(map(parse_case, CASES))
    command.add("--cases", nargs="+", type=parse_case, default=cases, metavar="BATCH@POSITION")
    command.add("--seconds", type=float, default=0.5, help="each case is repeated for this long")
    command.add("--builders", type=int, default=host.visible_cores(), help="for the baseline")
    with command.run() as (arguments, report):
        for model in map(command.model, arguments.models):
            run(model, command.peers(), arguments, report)


if __name__ == "__main__":
    main()
