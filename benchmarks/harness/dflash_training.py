"""Training a small DFlash head in PyTorch, on a frozen target's own answers."""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, rotate_half

from harness import Row
from harness.draft_heads import head_config

NUM_LAYERS = 3
BLOCK_SIZE = 8
BLOCKS_PER_TEXT = 24  # A step trains this many blocks of each text, which share its context.
LEARNING_RATE = 2e-3
WARM_UP = 0.03
DECAY = 4.0  # A draft only counts if those before it are right, so later ones weigh less.
IGNORED = -100


class Texts(NamedTuple):
    tokens: Tensor  # [texts, positions], padded with IGNORED
    answer_starts: Tensor
    lengths: Tensor
    states: Tensor  # [texts, positions, width]: the target's hidden states, side by side


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_width, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, key_width, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, key_width, bias=False)
        self.o_proj = nn.Linear(query_width, config.hidden_size, bias=False)
        self.q_norm = Norm(config.head_dim, config.rms_norm_eps)
        self.k_norm = Norm(config.head_dim, config.rms_norm_eps)

    def forward(self, x: Tensor, context: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        def heads(projected: Tensor) -> Tensor:
            return projected.unflatten(2, (-1, self.head_dim)).transpose(1, 2)

        def rotated(y: Tensor) -> Tensor:
            own = slice(-y.shape[2], None)
            return y * cos[:, None, own] + rotate_half(y) * sin[:, None, own]

        both = torch.cat([context, x.to(context.dtype)], dim=1)
        queries = rotated(self.q_norm(heads(self.q_proj(x))))
        keys = rotated(self.k_norm(heads(self.k_proj(both))))
        values = heads(self.v_proj(both))
        # With a mask, PyTorch's fused kernels need a key head for each query head.
        keys, values = (
            y.repeat_interleave(queries.shape[1] // y.shape[1], 1) for y in (keys, values)
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
        return self.o_proj(attended.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Qwen3MLP(config)

    def forward(self, x: Tensor, *attention_inputs: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), *attention_inputs)
        return x + self.mlp(self.post_attention_layernorm(x))


class Head(nn.Module):
    """A DFlash head, whose parameters have the names of a published checkpoint."""

    def __init__(self, config: Any, states_width: int) -> None:
        super().__init__()
        self.fc = nn.Linear(states_width, config.hidden_size, bias=False)
        self.hidden_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(NUM_LAYERS))
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)
        nn.init.constant_(self.norm.weight, 0.3)  # The first logits are then nearly even.

    def forward(self, x: Tensor, states: Tensor, *rope_and_mask: Tensor) -> Tensor:
        context = self.hidden_norm(self.fc(states))
        for layer in self.layers:
            x = layer(x, context, *rope_and_mask)
        return self.norm(x)


class Trainer:
    def __init__(
        self, checkpoint: str, pairs: list[tuple[list[int], list[int]]], device: str
    ) -> None:
        """Prepare the texts to train on.

        `pairs` has the token ids of each prompt and of the target's answer.
        """
        torch.manual_seed(0)
        self.device = device
        self.dtype = torch.bfloat16 if device == "cuda" else torch.float32
        target = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=self.dtype)
        self.target = target.to(device).requires_grad_(False)
        self.config = head_config("dflash", json.loads(target.config.to_json_string()))
        self.config |= {"num_hidden_layers": NUM_LAYERS, "block_size": BLOCK_SIZE}
        self.config |= {
            name: getattr(target.config, name) for name in ("head_dim", "intermediate_size")
        }
        self.texts = self._read(pairs)

        # The channels of the states differ in size a hundredfold. Saving folds this into `fc`.
        is_text = self.texts.tokens[:256, 1:] != IGNORED
        self.scales = 1 / self.texts.states[:256, 1:][is_text].float().std(dim=0)
        self.texts.states.mul_(self.scales)
        counts = (
            self.texts.tokens.clamp(min=0).flatten().bincount(minlength=target.config.vocab_size)
        )
        self.mask_token = self.config["dflash_config"]["mask_token_id"] = int(counts.argmin())
        self.head = Head(target.config, len(self.scales)).to(device)

    def train(self, seconds: float, batch_size: int) -> Row:
        """Train for a fixed time, in which the learning rate warms up and then falls to zero."""
        matrices = [weight for weight in self.head.parameters() if weight.ndim == 2]
        gains = [weight for weight in self.head.parameters() if weight.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.2}, {"params": gains, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, lr=0, betas=(0.9, 0.95), fused=True)
        self.loss(batch_size).backward()  # The first step loads kernels, which is not counted.
        started = time.perf_counter()
        losses = []
        while (progress := (time.perf_counter() - started) / seconds) < 1:
            for group in optimizer.param_groups:
                group["lr"] = LEARNING_RATE * min(progress / WARM_UP, 1 - progress)
            optimizer.zero_grad()
            loss = self.loss(batch_size)
            loss.backward()
            nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
            if len(losses) % 250 == 0:
                print(f"step {len(losses)}, loss {losses[-1]:.2f}", file=sys.stderr)
        epochs = len(losses) * batch_size / len(self.texts.tokens)
        return {
            "steps": len(losses),
            "epochs": epochs,
            "loss": torch.stack(losses[-20:]).mean().item(),
        }

    def save(self, folder: Path) -> None:
        tensors = self.head.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] * self.scales
        folder.mkdir(parents=True, exist_ok=True)
        stored = {name: tensor.bfloat16().cpu() for name, tensor in tensors.items()}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config | {"dtype": "bfloat16"}))

    def _read(self, pairs: list[tuple[list[int], list[int]]]) -> Texts:
        lengths = [len(prompt) + len(answer) for prompt, answer in pairs]
        # The last block may reach past the longest text. Attention is faster at a multiple of 16.
        width = 16 * math.ceil((max(lengths) + BLOCK_SIZE) / 16)
        padded = [(prompt + answer + [IGNORED] * width)[:width] for prompt, answer in pairs]
        tokens = torch.tensor(padded, device=self.device)
        layer_ids = self.config["dflash_config"]["target_layer_ids"]
        shape = *tokens.shape, len(layer_ids) * self.config["hidden_size"]
        states = torch.empty(shape, dtype=self.dtype, device=self.device)
        for batch, out in zip(tokens.split(256), states.split(256), strict=True):
            result = self.target.model(
                batch.clamp(min=0), output_hidden_states=True, use_cache=False
            )
            torch.cat([result.hidden_states[index + 1] for index in layer_ids], dim=2, out=out)
        starts = torch.tensor([len(prompt) for prompt, _ in pairs], device=self.device)
        return Texts(tokens, starts, torch.tensor(lengths, device=self.device), states)

    def loss(self, batch_size: int) -> Tensor:
        """Draft blocks at random places in some answers, and score them against what follows."""
        chosen = torch.randint(len(self.texts.tokens), (batch_size,), device=self.device)
        tokens, starts, lengths, states = (tensor[chosen] for tensor in self.texts)
        shares = torch.rand(batch_size, BLOCKS_PER_TEXT, device=self.device)
        anchors = starts[:, None] + (shares * (lengths - starts - 1)[:, None]).long()
        offsets = torch.arange(BLOCK_SIZE, device=self.device)
        positions = (anchors[:, :, None] + offsets).flatten(1)
        blocks = tokens.gather(1, positions).unflatten(1, (-1, BLOCK_SIZE))
        inputs = blocks.where(offsets == 0, self.mask_token).flatten(1)

        # A block sees the context before its first token, and all of itself.
        context_positions = torch.arange(tokens.shape[1], device=self.device).expand_as(tokens)
        sees_context = (
            context_positions[:, None] < anchors.repeat_interleave(BLOCK_SIZE, 1)[..., None]
        )
        block_of = torch.arange(positions.shape[1], device=self.device) // BLOCK_SIZE
        sees_block = (block_of[:, None] == block_of).expand(batch_size, -1, -1)
        mask = torch.cat([sees_context, sees_block], dim=2)[:, None]
        rope = self.target.model.rotary_emb(states, torch.cat([context_positions, positions], 1))

        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            x = self.head(self.target.model.embed_tokens(inputs).float(), states, *rope, mask)
        drafted = x.unflatten(1, (-1, BLOCK_SIZE))[:, :, 1:].to(self.dtype)
        logits = self.target.lm_head(drafted).flatten(0, 2)
        losses = functional.cross_entropy(logits, blocks[:, :, 1:].flatten(), reduction="none")
        weights = torch.exp(-offsets[:-1] / DECAY)
        return (losses.float().view(-1, BLOCK_SIZE - 1) * weights).mean() / weights.mean()
