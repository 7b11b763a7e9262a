// Copies the first `kept` 16-byte words of each head's cache from one row to another, and zeroes the
// rest. The cache is [planes, MAX_BATCH, heads, HEAD_WORDS], and the grid is [any, heads, planes].
extern "C" __global__ void move_row(uint4* cache, u64 source, u64 target, u64 kept) {
  auto head = [&](u64 row) {
    return cache + ((u64(blockIdx.z) * MAX_BATCH + row) * gridDim.y + blockIdx.y) * HEAD_WORDS;
  };
  for (u64 word = blockIdx.x * blockDim.x + threadIdx.x; word < HEAD_WORDS; word += gridDim.x * blockDim.x)
    head(target)[word] = word < kept ? head(source)[word] : uint4{};
}
