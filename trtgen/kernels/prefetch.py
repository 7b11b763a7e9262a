"""A Triton function that fetches the weights of later kernels into the L2 cache, on Hopper.

A small step is bound by reading weights, yet the GPU's memory idles between two matmuls: while one
drains, while attention or a norm runs, and while the next one starts. Matrices are stored in the
order in which they run, so a kernel can fill that time by fetching the bytes that come next.
"""

import triton
import triton.language as tl

PIECE_BYTES = tl.constexpr(2**14)  # One instruction fetches this many.


@triton.jit
def prefetch_weights(start, num_bytes, matrices_end, program, num_programs):
    """Fetch one program's share of the bytes from `start` on, and none past `matrices_end`."""
    first = start.to(tl.int64) // 16 * 16
    end = tl.minimum(first + num_bytes, matrices_end.to(tl.int64)) - PIECE_BYTES
    for address in range(first + program * PIECE_BYTES, end + 1, num_programs * PIECE_BYTES):
        tl.inline_asm_elementwise(
            """{
                .reg .b32 thread;
                .reg .pred is_first_thread;
                mov.u32 thread, %tid.x;
                setp.eq.u32 is_first_thread, thread, 0;
                @is_first_thread cp.async.bulk.prefetch.L2.global [$1], $2;
                mov.u32 $0, 0;
            }""",
            "=r,l,r",
            [address, tl.full([], PIECE_BYTES, tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
