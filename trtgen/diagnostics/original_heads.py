"""Draft heads as their makers' packages run them, in FP32. Ours are compared with these.

Nothing here uses a cache, or our own reading of the head's config.
"""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from trtgen.errors import TrtgenError
from trtgen.models.draft_heads.checkpoint import EMBEDDING
from trtgen.models.draft_heads.config import Method
from trtgen.models.draft_heads.layers import is_speculators_format
from trtgen.models.quantized.arrays import Floats
from trtgen.models.source import CONFIG, read_json
from trtgen.models.tensors import stored_tensors


class OriginalHead(Protocol):
    def logits(self, tokens: list[int], drafts: list[int]) -> Floats:
        """Return the logits for each of the `drafts` after `tokens`, given the drafts before it.

        A token that the head cannot choose has -inf.
        """


def _makers_package(method: Method, folder: Path) -> str:
    is_original_dflash = method == "dflash" and not is_speculators_format(
        read_json(folder / CONFIG)
    )
    return "dflash" if is_original_dflash else "speculators"


def load_original_head(method: Method, folder: Path, target: Any, checkpoint: Path) -> OriginalHead:
    """Load a head with its makers' package. `target` is transformers' model of `checkpoint`."""
    target.requires_grad_(False)
    package = _makers_package(method, folder)
    if importlib.util.find_spec(package) is None:
        raise TrtgenError(f"Running the original head needs {package}. Run: pip install {package}")
    try:
        if package == "dflash":
            return _DFlash(folder, target)
        head = _load_speculator(method, folder, checkpoint)
        if method == "dflash":
            return _SpeculatorsDFlash(head, target)
        return _Eagle3(head, target) if method == "eagle3" else _Mtp(head, target)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise TrtgenError(f"{package} cannot load {folder}: {error}") from error


class _DFlash:
    def __init__(self, folder: Path, target: Any) -> None:
        from dflash.model import DFlash2DraftModel, DFlashDraftModel

        is_second = "DFlash2DraftModel" in read_json(folder / CONFIG).get("architectures", ())
        kind = DFlash2DraftModel if is_second else DFlashDraftModel
        self._head = kind.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)
        self._target = target

    def logits(self, tokens: list[int], drafts: list[int]) -> Floats:
        from dflash.model import extract_context_feature

        head = self._head
        target = self._target
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[tokens[-1]] + [head.mask_token_id] * len(drafts)])
        options = head.config.to_dict() | getattr(head.config, "dflash_config", {})
        embedding = target.get_input_embeddings()
        # The package runs Gemma only in MLX, where the head gets the embedding's own scale.
        scale = options.get("input_embedding_scale", getattr(embedding, "embed_scale", 1.0))
        hidden = head(
            position_ids=torch.arange(len(tokens) + len(drafts))[None],
            noise_embedding=embedding.weight[block] * scale,
            target_hidden=extract_context_feature(states, head.target_layer_ids),
        )[0, 1:]
        logits = head.compute_logits(hidden, target.get_output_embeddings())
        if hasattr(head, "candidate_selector"):
            # Each position goes in as a sequence of its own, so that we can name its predecessor.
            predecessors = torch.tensor([tokens[-1], *drafts[:-1]])
            _, candidates, probabilities = head.candidate_selector.select(
                hidden[:, None], logits[:, None], predecessors, temperature=1.0
            )
            return _scattered(probabilities[:, 0].log(), candidates[:, 0], logits.shape[1])
        return np.asarray(logits)


class _Speculator:
    def __init__(self, head: Any, target: Any) -> None:
        self._head = head.requires_grad_(False)
        self._target = target

    def _states(self, tokens: list[int], length: int) -> torch.Tensor:
        """Return the inputs of the chosen layers side by side, with zeros up to `length` rows."""
        outputs: list[torch.Tensor] = []
        last_layer = self._target.get_decoder().layers[-1]
        with last_layer.register_forward_hook(lambda _, __, output: outputs.append(output)):
            result = self._target(torch.tensor([tokens]), output_hidden_states=True)
        # transformers applies the final norm to its last one.
        states = [*result.hidden_states[:-1], *outputs]
        chosen = torch.cat([states[index] for index in self._head.target_layer_ids], dim=-1)
        return torch.nn.functional.pad(chosen, (0, 0, 0, length - len(tokens)))

    def _in_target_vocabulary(self, logits: torch.Tensor) -> Floats:
        if not self._head.use_draft_vocab:
            return np.asarray(logits)
        ids = torch.arange(logits.shape[1]) + self._head.d2t
        return _scattered(logits, ids.expand_as(logits), self._head.verifier_vocab_size)


class _SpeculatorsDFlash(_Speculator):
    def logits(self, tokens: list[int], drafts: list[int]) -> Floats:
        head = self._head
        for module in head.modules():
            if hasattr(module, "block_size"):
                module.block_size = 1 + len(drafts)
        # This is the pass of training, in which the loss mask says where a block may start.
        input_ids = torch.tensor([tokens + drafts + [0]])
        length = input_ids.shape[1]
        hidden, logits, *_ = head._backbone_forward(
            hidden_states=self._states(tokens[:-1], length),
            input_ids=input_ids,
            loss_mask=torch.arange(length)[None] == len(tokens) - 1,
            verifier_last_hidden_states=torch.zeros(1, length, head.hidden_size),
            document_ids=torch.zeros_like(input_ids),
            max_anchors=1,
        )
        if hasattr(head, "candidate_selector"):
            predecessors = torch.tensor([tokens[-1], *drafts[:-1]])
            selector = head.candidate_selector
            candidates, scores = selector.select(logits[0, 1:], hidden[0, 1:], predecessors)
            return _scattered(scores, candidates, logits.shape[2])
        return self._in_target_vocabulary(logits[0, 1:])


class _Eagle3(_Speculator):
    def logits(self, tokens: list[int], drafts: list[int]) -> Floats:
        # Training unrolls the head at every position, and we keep the row of the last token.
        input_ids = torch.tensor([tokens[1:] + drafts])
        rows: list[torch.Tensor] = []

        def keep(_module: Any, _inputs: Any, logits: torch.Tensor) -> None:
            rows.append(logits[0, len(tokens) - 2])

        with self._head.lm_head.register_forward_hook(keep):
            self._head(
                hidden_states=self._states(tokens[:-1], input_ids.shape[1]),
                input_ids=input_ids,
                document_ids=torch.zeros_like(input_ids),
                ttt_steps=len(drafts),
            )
        return self._in_target_vocabulary(torch.stack(rows))


class _Mtp(_Speculator):
    def logits(self, tokens: list[int], drafts: list[int]) -> Floats:
        head = self._head
        hidden = self._target.get_decoder()(torch.tensor([tokens[:-1]])).last_hidden_state
        for num_drafts in range(len(drafts)):
            length = hidden.shape[1]
            positions = torch.arange(length)[None]
            output = head.layers[0](
                hidden_states=hidden,
                token_embeddings=head.embed_tokens(
                    torch.tensor([tokens[1:] + drafts[:num_drafts]])
                ),
                attention_mask=torch.full((1, 1, length, length), -torch.inf).triu(1),
                position_ids=positions,
                position_embeddings=head.rotary_emb(hidden, positions.expand(3, 1, length)),
            )
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
        return np.asarray(head.lm_head(hidden[0, -len(drafts) :]))


def _load_speculator(method: Method, folder: Path, checkpoint: Path) -> Any:
    """Load a head with the speculators package, whose converter reads the other formats."""
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from speculators.convert.eagle.eagle3_converter import Eagle3Converter
    from speculators.convert.mtp.converter import MTPConverter

    hf_config = read_json(folder / CONFIG)
    with tempfile.TemporaryDirectory() as converted:
        if method == "mtp":
            MTPConverter().convert(folder, converted, str(checkpoint), validate=False)
        elif not is_speculators_format(hf_config):
            # The converter takes the layer ids as an argument. See `eagle3._target_layers`.
            field = "eagle_aux_hidden_state_layer_ids"
            writers = (hf_config.get("eagle_config") or {}).get(field) or ()
            readers = hf_config.get(field) or [index + 1 for index in writers] or None
            Eagle3Converter().convert(
                folder, converted, str(checkpoint), validate=False, **{field: readers}
            )
        place = folder if is_speculators_format(hf_config) else converted
        config = SpeculatorModelConfig.from_pretrained(place)
        config.speculators_config.verifier.name_or_path = str(checkpoint)
        config.transformer_layer_config._attn_implementation = "eager"
        head = SpeculatorModel.from_pretrained(place, config=config).float().eval()
        if method == "eagle3" and EMBEDDING not in stored_tensors(Path(place)):
            # The package takes the target's embedding if its own holds NaN. Under a recent
            # transformers, a missing one holds whatever was in memory instead.
            head.embed_tokens.weight.data.fill_(torch.nan)
            head.load_verifier_weights()
        return head


def _scattered(scores: torch.Tensor, ids: torch.Tensor, vocabulary: int) -> Floats:
    return np.asarray(torch.full((len(scores), vocabulary), -torch.inf).scatter(1, ids, scores))
