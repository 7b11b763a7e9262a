"""The strongest peer: a hand-written decoder with a static cache, compiled and run as one graph.

A step also picks the token and feeds it back. Steps are replayed back to back, and nothing is read
or detokenized. Attention is timed in two forms, and the faster one counts.
"""

import time
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from harness.machine import restore_fast_launches
from harness.steps import FED, STEPS, Case, Outcome, Setup
from peers.torch_weights import Weights, WeightsOnDevice

torch.set_grad_enabled(False)
torch._dynamo.config.recompile_limit = 64


def written_out(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    def product(a: Tensor, b: Tensor) -> Tensor:
        """For one sequence a sum, which the compiler fuses and tunes."""
        return a.to(b.dtype) @ b if len(q) > 1 else (a.float()[..., None] * b[:, :, None]).sum(-2)

    scores = product(q * q.shape[-1] ** -0.5, keys.mT)
    return product((scores.float() + mask).softmax(-1), values).to(q.dtype)


ATTENTIONS = written_out, functional.scaled_dot_product_attention


class Decoder(WeightsOnDevice):
    def norm(self, x: Tensor, w: Weights, name: str) -> Tensor:
        gain, epsilon = w[f"{name}.weight"], self.spec.norm_epsilon
        if self.spec.norm == "rms":
            return functional.rms_norm(x, gain.shape, gain, epsilon)
        return functional.layer_norm(x, gain.shape, gain, w[f"{name}.bias"], epsilon)

    def linear(self, x: Tensor, w: Weights, name: str) -> Tensor:
        """Apart from its bias, the product of one token becomes a tuned reduction."""
        bias = w.get(f"{name}.bias")
        if bias is None or len(x) > 1:
            return functional.linear(x, w[f"{name}.weight"], bias)
        return functional.linear(x, w[f"{name}.weight"]) + bias

    def embed(self, w: Weights, tokens: Tensor, positions: Tensor, window: int) -> list[Tensor]:
        x = w["embedding.weight"][tokens]  # [batch, tokens, hidden]
        if not self.spec.rope:
            x = x + w["position_embedding.weight"][positions]
        hidden = torch.arange(window, device=x.device) > positions[:, None]
        mask = torch.zeros_like(hidden, dtype=x.dtype).masked_fill(hidden, -torch.inf)
        return [x, mask.repeat(self.spec.heads // self.spec.kv_heads, 1)]

    def layer(
        self,
        w: Weights,
        x: Tensor,
        mask: Tensor,
        positions: Tensor,
        cache: list[Tensor],
        attend: Callable[..., Tensor],
    ) -> Tensor:
        spec, (batch, tokens, _) = self.spec, x.shape
        qkv = self.linear(self.norm(x, w, "attention_norm"), w, "qkv")
        qkv = qkv.view(batch, tokens, -1, spec.head_dim).transpose(1, 2)
        q, k, v = qkv.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        if spec.rope:
            cos, sin = (self.tables[part][positions] for part in ("cos", "sin"))
            q, k = ((t * cos + t.roll(spec.head_dim // 2, -1) * sin).to(x.dtype) for t in (q, k))
        cache[0][:, :, positions], cache[1][:, :, positions] = k, v
        mixed = attend(q.reshape(batch, spec.kv_heads, -1, spec.head_dim), *cache, mask)
        mixed = mixed.reshape(batch, spec.heads, tokens, -1).transpose(1, 2).flatten(2)
        x = x + self.linear(mixed, w, "out")

        y = self.norm(x, w, "mlp_norm")
        if spec.gated:
            both = w["gate_up.weight"]  # for one token, two products fuse with the gating
            gate, up = (
                (y @ half.T for half in both.chunk(2)) if batch == 1 else (y @ both.T).chunk(2, -1)
            )
            return x + self.linear(functional.silu(gate) * up, w, "down")
        up = functional.gelu(self.linear(y, w, "up"), approximate="tanh")
        return x + self.linear(up, w, "down")

    def head(self, w: Weights, x: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        logits = self.linear(self.norm(x, w, "final_norm"), w, "head")[..., : self.spec.vocabulary]
        # In two stages, or one block of threads would search the whole vocabulary.
        padded = functional.pad(logits, (0, -self.spec.vocabulary % 1024), value=-torch.inf)
        best, places = padded.view(len(x), -1, 1024).max(-1)
        group = best.argmax(-1, keepdim=True)
        tokens.copy_(group * 1024 + places.gather(1, group))
        positions += 1
        return logits


class Sequences:
    """The state of one case, after its prompt. `parts` are the decoder's three, compiled."""

    def __init__(
        self,
        decoder: Decoder,
        parts: list[Callable],
        layers: list[Weights],
        setup: Setup,
        case: Case,
    ) -> None:
        self.outer, self.parts, self.window = decoder.outer, parts, setup.window(case)
        self.layers = [(w, decoder.cache(case.batch, self.window)) for w in layers]
        prompt = torch.tensor([case.prompt], device=setup.model.device)
        self.start = prompt.shape[1]
        self.tokens, self.positions = prompt.new_zeros(case.batch, 1), prompt.new_zeros(1)

        positions = torch.arange(self.start, device=setup.model.device)
        x, mask = decoder.embed(self.outer, prompt, positions, self.window)
        for w, cache in self.layers:
            x = decoder.layer(w, x, mask, positions, [plane[:1] for plane in cache], ATTENTIONS[1])
            for plane in cache:
                plane[1:] = plane[:1]

    def rewind(self) -> None:
        self.tokens.fill_(FED)
        self.positions.fill_(self.start).cpu()  # which waits for the device

    def step(self, attend: Callable[..., Tensor]) -> Tensor:
        embed, layer, head = self.parts
        x, mask = embed(self.outer, self.tokens, self.positions, self.window)
        for w, cache in self.layers:
            x = layer(w, x, mask, self.positions, cache, attend)
        return head(self.outer, x, self.tokens, self.positions)

    def measure(self, setup: Setup, attend: Callable[..., Tensor]) -> Outcome:
        self.rewind()
        replay = partial(self.step, attend)
        logits = replay()
        if setup.model.device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                logits = replay()
            self.rewind()
            (replay := graph.replay)()
        logprobs = logits[-1, 0].float().log_softmax(0).cpu().numpy()

        def timings() -> list[float]:
            self.rewind()
            started = time.perf_counter()
            for _ in range(STEPS):
                replay()
            self.tokens.cpu()
            return [(time.perf_counter() - started) / STEPS]

        restore_fast_launches(setup.model.device)
        timings()
        return Outcome(setup.repeat(timings), logprobs)


class CompiledTorch:
    def __init__(self, setup: Setup) -> None:
        """All layers share their compiled code, so one layer is enough to compile and tune it."""
        self.setup, self.decoder = setup, (decoder := Decoder(setup))
        settings = {"fullgraph": True, "dynamic": False, "disable": setup.model.device == "cpu"}
        self.parts = [
            torch.compile(part, options={"coordinate_descent_tuning": True}, **settings)
            for part in (decoder.embed, decoder.layer, decoder.head)
        ]
        first = [decoder.layer_weights(0)]
        for case in setup.cases:
            sequences = Sequences(decoder, self.parts, first, setup, case)
            for attend in ATTENTIONS:
                sequences.step(attend)
        torch.cuda.empty_cache()

    @cached_property
    def layers(self) -> list[Weights]:
        return list(map(self.decoder.layer_weights, range(self.decoder.spec.layers)))

    def run(self, case: Case) -> Outcome:
        sequences = Sequences(self.decoder, self.parts, self.layers, self.setup, case)
        outcomes = [sequences.measure(self.setup, attend) for attend in ATTENTIONS]
        return min(outcomes, key=lambda outcome: np.median(outcome.steps))
