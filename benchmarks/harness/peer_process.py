"""trtgen or vLLM, loaded in a worker process, where it runs the cases that it is asked for."""

import asyncio
import gc
import pkgutil
import traceback

from harness import Row
from harness.cases import DRAFTS, OVER_HTTP, Plan
from harness.models import Model
from harness.traffic import Request, perform
from harness.worker import describe_error
from peers import AsyncPeer

# Each peer's class and its scenarios. They are names, as neither interpreter need have both peers.
PEERS = {
    "trtgen": ("peers.async_trtgen:AsyncTrtgen", "harness.trtgen_scenarios:TrtgenScenarios"),
    "vllm": ("peers.async_vllm:AsyncVllm", "harness.scenarios:Scenarios"),
}
FACTORY = "harness.peer_process:PeerProcess"
# A peer that compiles kernels late runs these cases once before it is timed.
CASES_WITH_NEW_KERNELS = ("mixed", "images", *DRAFTS)
SETTLE_SECONDS = 0.03  # The requests that the last case cancelled leave in this time.


class PeerProcess:
    """Loads a peer and gets a first token from it. With a plan, it warms the peer up too."""

    def __init__(self, name: str, model: Model, settings: Row, plan: Plan | None = None) -> None:
        peer_class, self._scenarios_class = map(pkgutil.resolve_name, PEERS[name])
        self._plan = plan
        self._run = asyncio.Runner(loop_factory=peer_class.new_event_loop).run

        async def load() -> AsyncPeer:  # vLLM attaches itself to the running event loop.
            peer = peer_class(model, settings)
            await perform(peer.send, Request([1], 1))
            return peer

        self.peer = self._run(load())
        if plan:
            self._warm_up(plan)
            gc.collect()
            gc.freeze()  # Both peers' servers do this too.

    def describe(self) -> Row:
        return self.peer.describe()

    def run(self, case: str, seed: int) -> dict[str, Row]:
        """Return a case's rows by name. A case that fails gives a row with the error."""
        self._run(asyncio.sleep(SETTLE_SECONDS))
        scenarios = self._scenarios_class(self.peer, self._plan, f"{case} {seed}", self._run)
        method, *arguments = case.split("-")
        try:
            result = getattr(scenarios, method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            result = {"error": describe_error(error)}
        has_several_rows = all(isinstance(value, dict) for value in result.values())
        return result if has_several_rows else {case: result}

    def port(self) -> int:
        """Return the port of vLLM's HTTP server, or raise the error that kept it from starting."""
        return self._listening.result()

    def serve(self) -> None:
        """Run the event loop forever, so that vLLM's HTTP server can answer."""
        self._run(asyncio.Event().wait())

    def _warm_up(self, plan: Plan) -> None:
        self._scenarios_class(self.peer, plan, "warm-up", self._run).warm_up()
        for case in plan.cases:
            if self.peer.COMPILES_LATE and case in CASES_WITH_NEW_KERNELS:
                self.run(case, seed=-1)
        if set(plan.cases) & set(OVER_HTTP) and hasattr(self.peer, "listen"):
            self._listening = self._run(self._listen())

    async def _listen(self) -> asyncio.Task[int]:
        """Start vLLM's HTTP server in a task, whose error fails only the HTTP case."""
        task = asyncio.create_task(self.peer.listen())
        await asyncio.wait([task])
        return task
