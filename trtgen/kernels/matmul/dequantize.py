"""Triton functions that dequantize packed words in registers. graph/packing.py has the layout."""

import triton
import triton.language as tl

# Triton's interpreter cannot run inline assembly.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def decode(words, zero_point, INDEX: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """Return the value of code number INDEX of each word, less its zero point and unscaled."""
    # BF16 has too few mantissa bits for a uint8.
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE and KIND != "uint8" else tl.float16
    if KIND == "plain":
        values = words
    elif KIND == "int8":  # See graph/int8.py.
        values = _int32_to_float32(words << 24 - 8 * INDEX) * 2.0**-24
    elif KIND == "uint4":
        values = _decode_integer(words, zero_point, INDEX, 4, HALF)
    elif KIND == "uint8":
        values = _decode_integer(words, zero_point, INDEX, 8, HALF)
    elif KIND == "e2m1":
        values = _decode_float(words, INDEX, 2, 1, HALF)
    else:
        values = _decode_float(words, INDEX, 4, 3, HALF)
    return values


@triton.jit
def apply_scales(values, scales, DTYPE: tl.constexpr):
    """Multiply in DTYPE where the scales lose no digits in it, and otherwise in FP32."""
    if values.dtype == DTYPE and (scales.dtype == DTYPE or scales.dtype == tl.bfloat16):
        scaled = values * scales.to(DTYPE)
    else:
        scaled = (values.to(tl.float32) * scales.to(tl.float32)).to(DTYPE)
    return scaled


@triton.jit
def _decode_integer(words, zero_point, INDEX: tl.constexpr, BITS: tl.constexpr, HALF: tl.constexpr):
    """Put the code into the mantissa of a power of two, and subtract that power. This is exact."""
    MANTISSA_BITS: tl.constexpr = HALF.fp_mantissa_width
    # If the mantissa holds a whole byte, both of a byte's codes stay where one shift puts them.
    LOWEST_BIT: tl.constexpr = BITS * INDEX % 8 if MANTISSA_BITS >= 8 else 0
    EXPONENT: tl.constexpr = MANTISSA_BITS - LOWEST_BIT  # With it, the lowest bit is worth one.
    POWER_OF_TWO: tl.constexpr = HALF.exponent_bias + EXPONENT << MANTISSA_BITS
    bits = shift_mask_or(words, BITS * INDEX - LOWEST_BIT, 2**BITS - 1 << LOWEST_BIT, POWER_OF_TWO)
    return bits.to(HALF, bitcast=True) - (tl.cast(zero_point, HALF) + 2**EXPONENT)


@triton.jit
def _decode_float(
    words, INDEX: tl.constexpr, EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr,
    HALF: tl.constexpr,
):  # fmt: skip
    """Copy the code's fields into those of a 16-bit float, and correct the exponent's bias."""
    BITS: tl.constexpr = 1 + EXPONENT_BITS + MANTISSA_BITS
    LOWEST_BIT: tl.constexpr = HALF.fp_mantissa_width - MANTISSA_BITS
    MAGNITUDE_MASK: tl.constexpr = 2 ** (BITS - 1) - 1 << LOWEST_BIT
    EXPONENT_BIAS: tl.constexpr = 2 ** (EXPONENT_BITS - 1) - 1
    FACTOR: tl.constexpr = 2.0 ** (HALF.exponent_bias - EXPONENT_BIAS)
    sign = shift_mask_or(words, BITS * (INDEX + 1) - 16, -0x8000, 0)
    bits = shift_mask_or(words, BITS * INDEX - LOWEST_BIT, MAGNITUDE_MASK, sign)
    return bits.to(HALF, bitcast=True) * tl.full([], FACTOR, HALF)


@triton.jit
def _int32_to_float32(integers):
    """Convert in a way that the compiler cannot merge with a later cast.

    Triton 3.9 turns `(x.to(float32) * factor).to(float16)` into a conversion straight to FP16 if x
    has few significant bits. That conversion overflows, as the factor only comes after it.
    """
    if INTERPRETED:
        floats = integers.to(tl.float32)
    else:
        floats = tl.inline_asm_elementwise(
            "cvt.rn.f32.s32 $0, $1;", "=r,r", [integers], tl.float32, is_pure=True, pack=1
        )
    return floats


@triton.jit
def shift_mask_or(words, RIGHT: tl.constexpr, MASK: tl.constexpr, others):
    """Compute `(words >> RIGHT) & MASK | others` for the two words in a register at once.

    A negative RIGHT shifts left.
    """
    others = tl.cast(others, tl.int16)
    if INTERPRETED:
        result = (words >> RIGHT if RIGHT >= 0 else words << -RIGHT) & MASK | others
    else:
        SHIFT: tl.constexpr = f"sh{'r' if RIGHT >= 0 else 'l'}.b32 t, $1, {max(RIGHT, -RIGHT)}"
        result = tl.inline_asm_elementwise(
            f"{{ .reg .b32 t; {SHIFT}; lop3.b32 $0, t, $2, $3, 0xEA; }}",  # 0xEA is `a & b | c`
            "=r,r,r,r",
            [words, tl.full([], MASK, tl.int16), others],
            tl.int16,
            is_pure=True,
            pack=2,
        )
    return result
