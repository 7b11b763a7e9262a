"""Triton functions for a KV cache in int8 or FP8. cache_dtypes.py describes the rounding.

The scales of a token's key and value share one int32: the key's BF16 is in the low half.
"""

import triton
import triton.language as tl

HIGH_HALF = tl.constexpr(-(2**16))


@triton.jit
def quantize_key_value(key, value, code_type: tl.constexpr):
    """Return the codes of keys and values, which are [tokens, BLOCK_D], and their scales."""
    key_codes, key_scale = _quantize(key, code_type)
    value_codes, value_scale = _quantize(value, code_type)
    return key_codes, value_codes, (key_scale >> 16 & 0xFFFF) | value_scale


@triton.jit
def dequantize_key_value(key_codes, value_codes, scales, dtype: tl.constexpr):
    key = _dequantize(key_codes, scales << 16, dtype)
    return key, _dequantize(value_codes, scales & HIGH_HALF, dtype)


@triton.jit
def _quantize(x, code_type: tl.constexpr):
    """Return the codes, and the bits of each row's scale in FP32."""
    MAX_CODE: tl.constexpr = 127.0 if code_type == tl.int8 else 448.0
    x = x.to(tl.float32)
    # As integers, NaN is larger than every number, so a key that is not finite keeps that fault.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    scale = largest.to(tl.float32, bitcast=True) * (1 / MAX_CODE)
    scale_bits = scale.to(tl.int32, bitcast=True) & HIGH_HALF
    codes = x / scale_bits.to(tl.float32, bitcast=True)
    codes = tl.where(codes == codes, tl.minimum(tl.maximum(codes, -MAX_CODE), MAX_CODE), 0.0)
    if code_type == tl.int8:
        codes = tl.floor(codes + 0.5)
    return codes.to(code_type), scale_bits


@triton.jit
def _dequantize(codes, scale_bits, dtype: tl.constexpr):
    if codes.dtype == tl.int8 and dtype == tl.float16:
        # These bits are those of 1024 + 128 + code in FP16. That is quicker than a conversion.
        bits = codes.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
        widened = bits.to(tl.float16, bitcast=True) - 1152.0
    else:
        widened = codes.to(dtype)
    return widened * scale_bits.to(tl.float32, bitcast=True).to(dtype)
