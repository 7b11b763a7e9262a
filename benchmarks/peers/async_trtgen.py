"""trtgen, through `Generator.astream`."""

from contextlib import aclosing
from typing import TYPE_CHECKING

from trtgen import Generator

from harness import Row
from harness.images import QUESTION
from harness.models import GREEDY, Model
from harness.traffic import Request, TokenStream
from peers import DraftCounts

if TYPE_CHECKING:
    from trtgen.core.loop import Loop


class AsyncTrtgen:
    NUM_WARM_UP_REQUESTS = 4
    COMPILES_LATE = False
    new_event_loop = None  # This stands for asyncio's own.

    def __init__(self, model: Model, settings: Row) -> None:
        if head := model.head:
            speculation = {"speculate": head.folder or head.method}
            if not head.adaptive:
                speculation["num_draft_tokens"] = head.num_drafts
            settings = speculation | settings
        if model.adapters:
            adapters = {str(index): folder for index, folder in enumerate(model.adapters)}
            settings = {"adapters": adapters, "max_adapters": len(adapters)} | settings
        self._model = model
        self.generator = Generator(model.source, model.device, **settings)

    def describe(self) -> Row:
        generator = self.generator
        return {"settings": f"max_context={generator.max_context} max_batch={generator.max_batch}"}

    async def send(self, request: Request) -> TokenStream:
        options = GREEDY | (request.options or {})
        if self._model.adapters:
            options["adapter"] = str(self._model.adapter_for(request.prompt))
        prompt: list = request.prompt
        if request.image:
            parts = [{"type": "image", "image": request.image}, {"type": "text", "text": QUESTION}]
            prompt = [{"role": "user", "content": parts}]
        chunks = self.generator.astream(prompt, max_new_tokens=request.num_new_tokens, **options)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk.token_id, chunk.finish_reason

    def draft_counts(self) -> DraftCounts:
        stats = self._loop().stats()
        return DraftCounts(stats.num_draft_tokens, stats.num_accepted_tokens)

    def num_cache_tokens(self) -> int:
        """Return the number of tokens that the KV cache has room for."""
        from trtgen.kernels.span import BLOCK_SIZE

        return self._loop().executor.limits.num_blocks * BLOCK_SIZE

    def _loop(self) -> "Loop":
        from trtgen.generator import core_of  # A baseline checkout may lack the internal names.

        loop, _ = core_of(self.generator)
        return loop
