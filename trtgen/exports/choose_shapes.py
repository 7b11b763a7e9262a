"""Choosing an export's context, batch and chunk size from what its optimization profiles allow."""

from bisect import bisect_left
from dataclasses import dataclass

from trtgen.backends.tensors import Profile
from trtgen.errors import TrtgenError
from trtgen.exports.shapes import ExactShapes, Mode, Shapes
from trtgen.exports.signature import MASK, POSITIONS, CannotDrive, Shape, Signature

DEFAULT_CONTEXT = 4096
EXACT_CONTEXT = 1024  # This default is lower, because each load captures a graph for each length.
DEFAULT_BATCH = 4
LONGEST_CHUNK = 128


@dataclass(frozen=True, kw_only=True)
class ShapeChooser:
    """Chooses the limits that the user asked for, or else the widest that the profiles allow."""

    signature: Signature
    profiles: list[Profile]
    max_context: int | None  # These two are the user's settings.
    max_batch: int | None
    max_positions: int | None  # These two come from the model's config.json.
    sliding_window: int | None

    def choose(self, mode: Mode) -> Shapes:
        if mode.masks_past and not self.signature.can_mask_the_past(self.profiles):
            raise CannotDrive(f"its {MASK} is shorter than its past")
        return self._exact_shapes(mode) if mode.exact else self._padded_shapes()

    def _padded_shapes(self) -> Shapes:
        for name in (MASK, POSITIONS):
            if name not in self.signature.inputs:
                raise CannotDrive(f"it has no input {name}")
        if self.max_context and self.sliding_window and self.max_context > self.sliding_window:
            raise CannotDrive("its sliding window would count the padding")

        context = self.max_context or self._longest_padded_context()
        batch = self.max_batch or self._largest_batch(context)
        if batch > 1 and not self.signature.takes_batches:
            raise CannotDrive("its past has no dynamic batch axis", "Use max_batch=1.")
        longest_chunk = min(LONGEST_CHUNK, context - 1) if self.signature.takes_chunks else 1
        for chunk in range(longest_chunk, 0, -1):
            shapes = Shapes(batch, context, chunk)
            if self._allows(*shapes.prefills):
                break
        for shape in shapes.all:
            if not self._allows(shape):
                raise self._no_profile(shape)
        return shapes

    def _longest_padded_context(self) -> int:
        lengths = range(self._default_context(DEFAULT_CONTEXT), 1, -1)
        return next((length for length in lengths if self._allows(Shape(1, 1, length))), 2)

    def _largest_batch(self, context: int) -> int:
        sizes = range(DEFAULT_BATCH if self.signature.takes_batches else 1, 0, -1)
        return next((size for size in sizes if self._allows(*Shapes(size, context, 1).decodes)), 1)

    def _exact_shapes(self, mode: Mode) -> ExactShapes:
        if mode.min_past and POSITIONS not in self.signature.inputs:
            raise CannotDrive(f"it has no input {POSITIONS}")
        wanted = self.max_context or self._default_context(EXACT_CONTEXT)
        context = self._first_refused_past(mode, num_tokens=1, end=wanted)
        if context < (self.max_context or 2):
            raise self._no_profile(mode.exact_shape(context))

        chunk = 1 if mode.chunks == "never" else self._longest_exact_chunk(mode, context)
        last_start = mode.min_past
        if mode.chunks == "anywhere":
            last_start = self._first_refused_past(mode, chunk, end=context - chunk + 1) - 1
        return ExactShapes(
            max_batch=self.max_batch or DEFAULT_BATCH,
            max_context=context,
            chunk=chunk,
            mode=mode,
            last_start=last_start,
            max_layers=self.signature.max_layers,
        )

    def _longest_exact_chunk(self, mode: Mode, context: int) -> int:
        longest = min(LONGEST_CHUNK, context // 2) if self.signature.takes_chunks else 1
        for chunk in range(longest, 1, -1):
            if self._allows(mode.exact_shape(mode.min_past, chunk)):
                return chunk
        raise CannotDrive("it takes one token at a time")

    def _first_refused_past(self, mode: Mode, num_tokens: int, end: int) -> int:
        """Return the shortest past that no profile allows, or `end` if all below it are allowed."""
        past = mode.min_past
        while past < end:
            index = self.signature.find_profile(mode.exact_shape(past, num_tokens), self.profiles)
            if index is None:
                break
            past = self._end_of_profile(self.profiles[index], mode, num_tokens, range(past, end))
        return past

    def _end_of_profile(self, profile: Profile, mode: Mode, num_tokens: int, pasts: range) -> int:
        """Return the first of `pasts` beyond the one range of lengths that a profile allows."""

        def is_outside(past: int) -> bool:
            shape = mode.exact_shape(past, num_tokens)
            return self.signature.find_profile(shape, [profile]) is None

        return pasts.start + bisect_left(pasts, True, key=is_outside)

    def _allows(self, *shapes: Shape) -> bool:
        return all(self.signature.find_profile(each, self.profiles) is not None for each in shapes)

    def _default_context(self, most: int) -> int:
        return min(self.max_positions or most, self.sliding_window or most, most)

    def _no_profile(self, needed: Shape) -> TrtgenError:
        sizes = list(self.signature.input_shapes(needed).items())[:4]
        return CannotDrive(
            f"no profile of it allows {', '.join(f'{n} {list(size)}' for n, size in sizes)}",
            "Lower max_context or max_batch, build it with a profile that starts at one new token "
            "and an empty past, or give trtgen an ONNX file with dynamic axes.",
        )
