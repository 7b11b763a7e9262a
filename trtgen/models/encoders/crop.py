"""A crop: an image, or a piece of one, in the form that the vision encoder reads."""

from hashlib import sha256

import msgspec
import numpy as np
from numpy.typing import NDArray

from trtgen.models.encoders.config import CHANNELS, EncoderConfig

NUM_TAPS = 4  # A patch's position embedding is a weighted sum of this many rows of the table.
# A patch's geometry is its row and column, its taps' rows of the table, and then their weights.
GEOMETRY_WIDTH = 2 + 2 * NUM_TAPS


class Crop(msgspec.Struct, frozen=True, gc=False):
    """The patches of one crop, and its place in the prompt.

    Its patches attend to each other. Those that become one token lie next to each other.
    """

    rows: int  # These two count tokens.
    columns: int
    pixels: bytes  # uint8 [patches, channels, patch_size, patch_size]
    geometry: bytes  # float32 [patches, GEOMETRY_WIDTH]
    digest: bytes  # The SHA-256 of the above.
    start: int = 0  # The index of its first token in the prompt.

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def num_patches(self) -> int:
        return len(self.geometry) // (4 * GEOMETRY_WIDTH)

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    def __repr__(self) -> str:
        return f"<a crop of {self.rows} x {self.columns} tokens at {self.start}>"


def crop_of(config: EncoderConfig, picture: NDArray[np.uint8]) -> Crop:
    """Cut a picture [channels, height, width] into patches. Its sides must be whole tokens."""
    size = config.patch_size
    merge = config.merge_size
    rows, columns = (side // (size * merge) for side in picture.shape[1:])
    # Moving each line of a patch as one item is several times as quick.
    lines = np.ascontiguousarray(picture).view(f"V{size}")
    grid = lines.reshape(CHANNELS, rows, merge, size, columns, merge)
    pixels = np.ascontiguousarray(grid.transpose(1, 4, 2, 5, 0, 3)).tobytes()
    digest = sha256(f"{rows} x {columns} ".encode())
    digest.update(pixels)
    return Crop(rows, columns, pixels, _geometry(config, rows, columns).tobytes(), digest.digest())


def _geometry(config: EncoderConfig, rows: int, columns: int) -> NDArray[np.float32]:
    merge = config.merge_size
    token_row, token_column, inner_row, inner_column = np.indices((rows, columns, merge, merge))
    row = (token_row * merge + inner_row).ravel()
    column = (token_column * merge + inner_column).ravel()
    side = int(config.num_positions**0.5)
    if config.processor == "qwen":  # The table is a square that is stretched over the crop.
        taps = [
            (row_index * side + column_index, row_weight * column_weight)
            for row_index, row_weight in _neighbours(row, rows * merge, side)
            for column_index, column_weight in _neighbours(column, columns * merge, side)
        ]
    elif config.processor == "gemma4":  # The table has a half for columns and a half for rows.
        ones = np.ones(len(row))
        taps = [(column, ones), (config.num_positions // 2 + row, ones)]
    else:
        taps = [(row * side + column, np.ones(len(row)))]

    geometry = np.zeros((len(row), GEOMETRY_WIDTH), np.float32)
    geometry[:, 0] = row
    geometry[:, 1] = column
    for tap, (index, weight) in enumerate(taps):
        geometry[:, 2 + tap] = index
        geometry[:, 2 + NUM_TAPS + tap] = weight
    return geometry


def _neighbours(
    index: NDArray[np.int64], length: int, side: int
) -> list[tuple[NDArray[np.int64], NDArray[np.float64]]]:
    """Interpolate linearly between `side` entries, whose first and last lie at the axis' ends."""
    place = index * (side - 1) / max(length - 1, 1)
    lower = place.astype(np.int64)
    upper = np.minimum(lower + 1, side - 1)
    return [(lower, 1 - (place - lower)), (upper, place - lower)]
