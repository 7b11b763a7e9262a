// A team is the thread blocks that share one row of logits. They are all resident at once, so they
// can wait for each other. All sums are integers, so no result depends on the order of arrival.

using u32 = unsigned;
using u64 = unsigned long long;

struct Exchange {
  // Two buffers take turns, because a fast block may write while a slow one still reads.
  u64 values[2][MAX_TEAM_BLOCKS][BINS];
  u64 arrivals;
};

struct Max {
  __device__ u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

struct Sum {
  __device__ u64 operator()(u64 a, u64 b) const { return a + b; }
};

struct Team {
  Exchange& exchange;
  int round;

  __device__ static bool leader() { return blockIdx.x == 0 && threadIdx.x == 0; }

  // Combine one value from every thread of the team, and give each thread the result.
  template <class Op>
  __device__ u64 reduce(u64 value, Op op) {
    __shared__ u64 warps[THREADS / 32], result;
    value = reduce_warp(value, op);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x < 32) value = reduce_warp(threadIdx.x < THREADS / 32 ? warps[threadIdx.x] : 0, op);
    value = across_blocks(value, 1, op);
    if (threadIdx.x == 0) result = value;
    __syncthreads();
    return result;
  }

  // For each of the first `count` threads, combine the values of that thread in all blocks.
  template <class Op>
  __device__ u64 across_blocks(u64 value, int count, Op op) {
    if (gridDim.x == 1) {
      __syncthreads();
      return threadIdx.x < count ? value : 0;
    }
    auto values = exchange.values[round++ % 2];
    if (threadIdx.x < count) values[blockIdx.x][threadIdx.x] = value;
    barrier();
    value = 0;
    if (threadIdx.x < count) {
#pragma unroll
      for (int block = 0; block < MAX_TEAM_BLOCKS; block++)
        value = op(value, block < gridDim.x ? __ldcg(&values[block][threadIdx.x]) : 0);
    }
    return value;
  }

  template <class Op>
  __device__ static u64 reduce_warp(u64 value, Op op) {
    for (int step = 16; step; step /= 2) value = op(value, __shfl_xor_sync(~0u, value, step));
    return value;
  }

  // Every barrier adds MAX_TEAM_BLOCKS to the counter, however many blocks there are.
  __device__ void barrier() {
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      u64 ticket = atomicAdd(&exchange.arrivals, blockIdx.x ? 1ull : u64(MAX_TEAM_BLOCKS + 1 - gridDim.x));
      while (*(volatile u64*)&exchange.arrivals / MAX_TEAM_BLOCKS == ticket / MAX_TEAM_BLOCKS) {
      }
      __threadfence();
    }
    __syncthreads();
  }
};
