// Copying between our paged KV cache and an export's own past and present tensors. on_host.py is the
// reference. Every grid is [any, rows, PASTS + 1]: a plane for each past, and one for the other tensors.
// The constants in capitals come from on_gpu.py. WORD is the widest type that divides every column.
// A line is one head of one layer: its keys or values at all positions.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// This is `Row` in shapes.py. A row that only pads the pass is all zeros.
struct Row {
  u32 start, length, first_logits_row, num_samples, num_filled, first_token, block_table;
};

struct Past {
  WORD* cache;    // [blocks, outer, inner, BLOCK, width]
  WORD* past;     // [outer, rows, inner, old, width]
  WORD* present;  // [outer, rows, inner, old + count, width]
  u64 outer, inner, width;

  __device__ u32 lines() const { return outer * inner; }

  // Return a word of a sequence's line in the paged cache, counted from its first position.
  __device__ WORD& cached(const int* table, u32 line, u32 word) const {
    const u32 words = BLOCK * width;
    return cache[(u64(table[word / words]) * lines() + line) * words + word % words];
  }

  // Return where this thread block's row has a line, in a past or present of `time` positions.
  __device__ u64 at(u32 line, u64 time) const {
    return ((line / u32(inner) * gridDim.y + blockIdx.y) * inner + line % u32(inner)) * time * width;
  }
};

#define FOR_EACH(i, end) \
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < (end); i += gridDim.x * blockDim.x)

#define PASS const Past *pasts, const Row *rows, const int *tables, u64 count, u64 old

// Fill the export's inputs for `count` new tokens behind a past of `old`. An input that it lacks is null.
extern "C" __global__ void before(PASS, const int* tokens, ID* ids, POSITION* positions, MASK* mask) {
  const Row row = rows[blockIdx.y];
  if (blockIdx.z == PASTS) {
    FOR_EACH(i, count) {
      const u32 real = min(i, max(row.length, 1u) - 1);
      ids[blockIdx.y * count + i] = tokens[row.first_token + real];
      if (positions) positions[blockIdx.y * count + i] = row.start + real;
    }
    const u32 masked = MASKS_PAST ? old : 0, columns = mask ? masked + count : 0;
    FOR_EACH(i, columns) mask[blockIdx.y * columns + i] = i < row.start || i >= masked ? MASK_ONE : 0;
    return;
  }
  const Past p = pasts[blockIdx.z];
  const u32 words = old * p.width, filled = row.num_filled * p.width;
  FOR_EACH(i, p.lines() * words) {
    const u32 line = i / words, word = i % words;
    p.past[p.at(line, old) + word] = word < filled ? p.cached(tables + row.block_table, line, word) : WORD{};
  }
}

__device__ float widened(LOGIT bits) {
  if (sizeof(LOGIT) == 4) return __uint_as_float(bits);
  if (BFLOAT) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
  return value;
}

// Copy the logits to the sampler, and the new keys and values to the paged cache.
extern "C" __global__ void after(PASS, const LOGIT* export_logits, float* logits) {
  const Row row = rows[blockIdx.y];
  if (blockIdx.z == PASTS) {
    export_logits += (blockIdx.y * count + row.length - row.num_samples) * VOCABULARY;
    FOR_EACH(i, row.num_samples * VOCABULARY) logits[u64(row.first_logits_row) * VOCABULARY + i] = widened(export_logits[i]);
    return;
  }
  const Past p = pasts[blockIdx.z];
  const u32 words = row.length * p.width;
  FOR_EACH(i, p.lines() * words) {
    const u32 line = i / words, word = i % words;
    p.cached(tables + row.block_table, line, row.start * p.width + word) =
        p.present[p.at(line, old + count) + old * p.width + word];
  }
}
