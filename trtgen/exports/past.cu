// Drives an export with a growing cache through a past of fixed length. cpu/export.py is the
// reference. Every grid is [any, rows, PASTS + 1], and its last plane handles the other tensors.
// The constants in capitals come from export.py. WORD is the widest type that tiles every column.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct Past {
  WORD* cache;    // [MAX_BATCH, outer, inner, CAPACITY, width]
  WORD* past;     // [outer, rows, inner, old, width]
  WORD* present;  // [outer, rows, inner, old + count, width]
  u64 outer, inner, width;

  __device__ u32 lines() const { return outer * inner; }

  __device__ WORD* cached(u64 row, u32 line) const {
    return cache + (row * lines() + line) * CAPACITY * width;
  }

  // Where this block's row has a line, in a past or present of `time` columns.
  __device__ u64 at(u32 line, u64 time) const {
    return ((line / u32(inner) * gridDim.y + blockIdx.y) * inner + line % u32(inner)) * time * width;
  }
};

#define FOR_EACH(i, end) \
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < (end); i += gridDim.x * blockDim.x)

// `last` is null in a decode step. An idle row may be further on than this past is long.
#define STEP const Past *pasts, const u64 *starts, const u64 *last, u64 first_row, u64 count, u64 old
#define START min(starts[blockIdx.y], old)
#define LAST (last ? *last : 0)

extern "C" __global__ void before(STEP, const u64* tokens, ID* ids, POSITION* positions, MASK* mask) {
  const u32 row = blockIdx.y;
  if (blockIdx.z == PASTS) {
    FOR_EACH(i, count) {
      ids[row * count + i] = tokens[row * count + i];
      positions[row * count + i] = START + min(u64(i), LAST);
    }
    FOR_EACH(i, old + count) mask[row * (old + count) + i] = i < START || i >= old ? MASK_ONE : 0;
    return;
  }
  const Past p = pasts[blockIdx.z];
  const u32 words = old * p.width;
  FOR_EACH(i, p.lines() * words)
    p.past[p.at(i / words, old) + i % words] = p.cached(first_row + row, i / words)[i % words];
}

__device__ float widened(LOGIT bits) {
  if (sizeof(LOGIT) == 4) return __uint_as_float(bits);
  if (BFLOAT) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
  return value;
}

extern "C" __global__ void after(STEP, const LOGIT* theirs, float* ours, u64 every_token) {
  const u32 row = blockIdx.y;
  if (blockIdx.z == PASTS) {
    theirs += (row * count + (every_token ? 0 : LAST)) * VOCABULARY;
    FOR_EACH(i, (every_token ? count : 1) * VOCABULARY) ours[u64(row) * VOCABULARY + i] = widened(theirs[i]);
    return;
  }
  if (starts[row] > old) return;  // an idle row, whose cache may still be wanted
  const Past p = pasts[blockIdx.z];
  const u32 words = (LAST + 1) * p.width;
  FOR_EACH(i, p.lines() * words)
    p.cached(first_row + row, i / words)[START * p.width + i % words] =
        p.present[p.at(i / words, old + count) + old * p.width + i % words];
}

extern "C" __global__ void move_row(const Past* pasts, u64 source, u64 target, u64 length) {
  if (blockIdx.z == PASTS) return;
  const Past p = pasts[blockIdx.z];
  const u32 words = CAPACITY * p.width;
  FOR_EACH(i, p.lines() * words)
    p.cached(target, 0)[i] = i % words < length * p.width ? p.cached(source, 0)[i] : WORD{};
}
