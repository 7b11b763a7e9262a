"""Turning images into crops for the vision encoder, and giving them their places in a prompt.

A chat template writes one marker for each image. That marker is replaced by the text which the
model expects around the image, with one image token for each crop. After tokenizing, each of those
tokens is repeated as often as its crop has tokens.

Each turn of a chat brings all its earlier images again, so the crops of the latest files are kept.
"""

import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tokenizers
from cachetools import LRUCache
from msgspec.structs import replace

from trtgen.errors import ArgumentError, PromptTooLong
from trtgen.inputs.images import OpenedImage, open_images
from trtgen.models.encoders.config import CHANNELS, EncoderConfig
from trtgen.models.encoders.crop import Crop, crop_of
from trtgen.models.encoders.qwen import MAX_ASPECT_RATIO

if TYPE_CHECKING:
    from PIL.Image import Image

PROCESSOR_CLASSES = {
    "gemma3": "Gemma3ImageProcessorPil",
    "gemma4": "Gemma4ImageProcessorPil",
    "idefics3": "Idefics3ImageProcessorPil",
    "qwen": "Qwen2VLImageProcessorPil",
}
IDEFICS3_BORDER = "<fake_token_around_image>"
# A chat whose images do not all fit gets no hits, so this is above the server's limit for one.
CACHE_BYTES = 288 * 2**20


class PreparedImage(NamedTuple):
    text: str  # This replaces the template's marker.
    crops: list[Crop]

    def num_bytes(self) -> int:
        return sum(len(crop.pixels) + len(crop.geometry) for crop in self.crops)


class ImageTokens:
    """Prepares a prompt's images for one model.

    `opens_files` allows paths as images, which a server must not.
    """

    def __init__(
        self,
        config: EncoderConfig,
        backend: tokenizers.Tokenizer,
        max_context: int,
        opens_files: bool,
    ) -> None:
        self._config = config
        self._max_context = max_context
        self._opens_files = opens_files
        self._cache = LRUCache[Hashable, PreparedImage](CACHE_BYTES, PreparedImage.num_bytes)
        self._cache_lock = threading.Lock()
        ids = config.image_token, config.start_token, config.end_token
        self._token, self._start, self._end = (
            "" if token is None else backend.id_to_token(token) or "" for token in ids
        )
        self.control_tokens = [name for name in (self._token, self._start, self._end) if name]
        self.marker: str = self._start if config.processor == "gemma3" else self._token
        # This is all that a template writes for an image. Qwen's surrounds the marker itself.
        self.template_text = self.marker
        if config.processor == "qwen":
            self.template_text = self._start + self.marker + self._end

    def prepare(
        self, parts: Sequence[Mapping[str, Any]], cache_salt: str | None = None
    ) -> list[PreparedImage]:
        """Decode and resize the images, and stop as soon as they are too many for the context."""
        if not (self.marker and self._token):
            raise ArgumentError("The model's tokenizer lacks the tokens that stand for an image.")
        prepared = []
        num_tokens = 0
        for image in open_images(parts, self._opens_files):
            prepared.append(self._cached(image, cache_salt))
            num_tokens += sum(crop.num_tokens for crop in prepared[-1].crops)
            if num_tokens > self._max_context:
                raise PromptTooLong(
                    f"Up to image {len(prepared)}, the images take {num_tokens} tokens, and the "
                    f"engine's max_context is {self._max_context}. Send fewer or smaller images."
                )
        return prepared

    def expand_markers(self, text: str, images: list[PreparedImage]) -> str:
        """Replace each marker. The text must hold none that the template has not written."""
        first, *rest = text.split(self.marker)
        if len(rest) != len(images):
            raise ArgumentError(
                f"The chat template wrote {len(rest)} markers for {len(images)} images. "
                "Move the images into a user message, or pass another chat template."
            )
        return first + "".join(
            image.text + after for image, after in zip(images, rest, strict=True)
        )

    def place_crops(
        self, ids: list[int], images: list[PreparedImage]
    ) -> tuple[list[int], tuple[Crop, ...]]:
        """Repeat each image token for its crop. Return the ids, and the crops with their starts."""
        crops = [crop for image in images for crop in image.crops]
        places = [index for index, token in enumerate(ids) if token == self._config.image_token]
        if len(places) != len(crops):
            raise ArgumentError(f"The model's tokenizer does not keep {self._token} as one token.")
        counts = np.ones(len(ids), np.int64)
        counts[places] = [crop.num_tokens for crop in crops]
        starts = (np.cumsum(counts) - counts)[places].tolist()
        placed = (replace(crop, start=start) for crop, start in zip(crops, starts, strict=True))
        return np.repeat(ids, counts).tolist(), tuple(placed)

    def _cached(self, image: OpenedImage, cache_salt: str | None) -> PreparedImage:
        """Prepare an image, unless the cache has its file's crops.

        Requests with different salts share nothing, as the time would reveal a hit.
        """
        if image.file is None:  # The caller may have drawn on a PIL image since.
            return self._prepared(image)
        key = cache_salt, sha256(image.file).digest()
        with self._cache_lock:
            prepared = self._cache.get(key)
        if prepared is None:
            prepared = self._prepared(image)
            with self._cache_lock, suppress(ValueError):  # It may be larger than the cache.
                self._cache[key] = prepared
        return prepared

    def _prepared(self, image: OpenedImage) -> PreparedImage:
        for_family = getattr(self, f"_for_{self._config.processor}")
        prepared: PreparedImage = for_family(image.decode())
        return prepared

    def _for_qwen(self, picture: "Image") -> PreparedImage:
        """The processor only chooses the size, as it is slow to cut patches in FP32."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        config = self._config
        picture = _within_aspect_ratio(picture)
        height, width = smart_resize(
            picture.height,
            picture.width,
            factor=config.patch_size * config.merge_size,
            min_pixels=self._processor.size["shortest_edge"],
            max_pixels=self._processor.size["longest_edge"],
        )
        if height * width > config.max_patches * config.patch_size**2:
            raise ArgumentError(f"An image of {picture.width} x {picture.height} is too narrow.")
        resized = picture.resize((width, height), self._processor.resample)
        channels = np.stack([np.asarray(channel) for channel in resized.split()])
        return PreparedImage(self._token, [crop_of(config, channels)])

    def _for_idefics3(self, picture: "Image") -> PreparedImage:
        """A large image is a grid of crops, and then one more crop that shows all of it."""
        output = self._process(picture, return_row_col_info=True)
        text = ""
        for row in range(1, output["rows"][0][0] + 1):
            for column in range(1, output["cols"][0][0] + 1):
                text += f"{IDEFICS3_BORDER}<row_{row}_col_{column}>{self._token}"
            text += "\n"
        if text:
            text += "\n"
        text += f"{IDEFICS3_BORDER}<global-img>{self._token}{IDEFICS3_BORDER}"
        squares = output["pixel_values"][0].astype(np.uint8)
        return PreparedImage(text, [crop_of(self._config, square) for square in squares])

    def _for_gemma3(self, picture: "Image") -> PreparedImage:
        square = self._process(picture)["pixel_values"][0].astype(np.uint8)
        text = f"\n\n{self._start}{self._token}{self._end}\n\n"
        return PreparedImage(text, [crop_of(self._config, square)])

    def _for_gemma4(self, picture: "Image") -> PreparedImage:
        """The processor gives patches row by row, with their channels last, and then padding."""
        output = self._process(picture)
        size = self._config.patch_size
        width, height = output["image_position_ids"][0].max(axis=0) + 1
        patches = output["pixel_values"][0, : width * height].astype(np.uint8)
        grid = patches.reshape(height, width, size, size, CHANNELS).transpose(4, 0, 2, 1, 3)
        crop = crop_of(self._config, grid.reshape(CHANNELS, height * size, width * size))
        return PreparedImage(self._start + self._token + self._end, [crop])

    def _process(self, picture: "Image", **options: Any) -> Any:
        """Resize as the model expects. The pixels stay bytes, as the encoder normalizes them."""
        return self._processor(
            [picture], do_rescale=False, do_normalize=False, return_tensors="np", **options
        )

    @cached_property
    def _processor(self) -> Any:
        return processor_class(self._config).from_dict(self._config.processor_settings)


def processor_class(config: EncoderConfig) -> Any:
    """Return transformers' image processor in its form for Pillow, which needs no torch."""
    import transformers

    return getattr(transformers, PROCESSOR_CLASSES[config.processor])


def _within_aspect_ratio(picture: "Image") -> "Image":
    """Widen a very long picture with white. Scaling it down first bounds the memory for that."""
    from PIL import ImageOps

    longer = max(picture.size)
    if longer <= MAX_ASPECT_RATIO * min(picture.size):
        return picture
    shorter = min(-(-longer // MAX_ASPECT_RATIO), 256)
    longer = min(longer, MAX_ASPECT_RATIO * shorter)
    is_tall = picture.height > picture.width
    scale = longer / max(picture.size)
    picture = picture.resize(
        (max(1, int(picture.width * scale)), max(1, int(picture.height * scale)))
    )
    size = (shorter, longer) if is_tall else (longer, shorter)
    border = 0, 0, size[0] - picture.width, size[1] - picture.height
    return ImageOps.expand(picture, border, fill="white")
