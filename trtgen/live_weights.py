"""Changing a loaded model between requests: new weights, sleeping and waking."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

from trtgen.core.loop import Loop
from trtgen.engine.encoder_update import convert_encoder_update
from trtgen.engine.family import family_of, hf_config_of
from trtgen.engine.manifest import Manifest
from trtgen.engine.update import WeightUpdate
from trtgen.errors import TrtgenError
from trtgen.executor.protocol import LiveRunner
from trtgen.models.state_dict import NamedTensors, StateDict

ASLEEP = "This Generator is asleep. Call wake() first."
HALF_WRITTEN = (
    "An update of this Generator's weights was cut short, so they are half written. "
    "Call update_weights with those tensors again."
)


class LiveWeights:
    def __init__(self, loop: Loop, manifest: Manifest | None) -> None:
        """Take a loaded model's loop and its manifest, which a user's ONNX file or plan lacks."""
        self._loop = loop
        self._manifest = manifest
        self._is_asleep = False
        self._half_written: set[str] = set()

    def update(self, tensors: NamedTensors) -> None:
        self._loop.check_not_closed()
        manifest = self._require_engine()
        family = family_of(manifest)
        state = StateDict(tensors, manifest.spec, family, self._hf_config if family.folded else {})
        update = WeightUpdate(state, manifest)  # Requests go on during the conversion.
        encoder = self._loop.executor.encoder
        encoder_weights = {}
        if encoder and state.in_vision_encoder:
            encoder_weights = convert_encoder_update(
                state.in_vision_encoder, encoder.config, manifest.precision.dtype
            )
        names = [*update.names, *(f"encoder.{name}" for name in encoder_weights)]
        with self._paused() as runner:
            self._half_written.update(names)
            runner.write_weights(update)
            if encoder:
                encoder.write_weights(encoder_weights)
            self._half_written.difference_update(names)

    def sleep(self) -> None:
        with self._paused() as runner:
            if not self._is_asleep:
                runner.prepare_to_sleep()
            self._is_asleep = True
            runner.sleep()

    def wake(self) -> None:
        self._loop.check_not_closed()
        if self._is_asleep:
            with self._paused() as runner:
                runner.wake()
                self._is_asleep = False

    def _require_engine(self) -> Manifest:
        if self._manifest is None:
            raise TrtgenError(
                "update_weights and sleep are for checkpoints and engine folders, not exports."
            )
        return self._manifest

    @cached_property
    def _hf_config(self) -> dict[str, Any]:
        manifest = self._require_engine()
        try:
            return hf_config_of(manifest)
        except TrtgenError as error:
            raise TrtgenError(
                "For this model, update_weights needs the config.json of the engine's checkpoint, "
                f"{manifest.source}. {error}"
            ) from error

    @contextmanager
    def _paused(self) -> Iterator[LiveRunner]:
        """Pause the loop. Afterwards it refuses requests if the model is in no state to answer."""
        self._require_engine()
        with self._loop.paused():
            try:
                yield cast(LiveRunner, self._loop.executor.model)  # type: ignore[attr-defined]
            finally:
                if self._is_asleep:
                    self._loop.refusal = ASLEEP
                else:
                    self._loop.refusal = HALF_WRITTEN if self._half_written else None
