using u32 = unsigned;
using u64 = unsigned long long;

// Copies the first `length` positions of the cache from one row to another, and zeroes the rest.
// The grid is [any, heads, planes]. A head is [positions, HEAD_DIM] in the even planes, which hold
// keys, and [HEAD_DIM, positions] in the odd ones. Both are copied in words of 16 bytes.
extern "C" __global__ void move_row(uint4* cache, u64 source, u64 target, u64 length) {
  constexpr u32 LINE_WORDS = CAPACITY * ITEM_BYTES / 16, HEAD_WORDS = LINE_WORDS * HEAD_DIM;
  auto head = [&](u64 row) {
    return cache + ((u64(blockIdx.z) * MAX_BATCH + row) * gridDim.y + blockIdx.y) * HEAD_WORDS;
  };
  for (u32 word = blockIdx.x * blockDim.x + threadIdx.x; word < HEAD_WORDS; word += gridDim.x * blockDim.x) {
    u32 position = (blockIdx.z % 2 ? word % LINE_WORDS * 16 : word * 16 / HEAD_DIM) / ITEM_BYTES;
    head(target)[word] = position < length ? head(source)[word] : uint4{};
  }
}
