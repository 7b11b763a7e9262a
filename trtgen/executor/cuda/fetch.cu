// The first kernel of a step. It takes the next message from the host's ring: see inbox.py.

struct Section {
  int* words;
  long long length;  // of what the last message left there
};

// One block. Section 0 holds tokens, where ~slot stands for the last that was sampled for the slot.
extern "C" __global__ void __launch_bounds__(THREADS)
    fetch(const volatile int* ring, unsigned long long mask, unsigned* cursor, Section* sections,
          unsigned long long count, const int* last_sampled) {
  __shared__ int first[THREADS];  // most messages cross the bus in this one trip
  __shared__ Section known[MOST_SECTIONS];
  const unsigned start = *cursor;
  if (threadIdx.x < count) known[threadIdx.x] = sections[threadIdx.x];
  first[threadIdx.x] = ring[(start + threadIdx.x) & mask];
  __syncthreads();

  int at = count;
  for (int section = 0; section < count; at += first[section++]) {
    const int length = first[section], end = max(length, int(known[section].length));
#pragma unroll 4
    for (int index = threadIdx.x; index < end; index += THREADS) {
      int word = 0;
      if (index < length) word = at + index < THREADS ? first[at + index] : ring[(start + at + index) & mask];
      known[section].words[index] = section == 0 && word < 0 ? last_sampled[~word] : word;
    }
  }
  if (threadIdx.x < count) sections[threadIdx.x].length = first[threadIdx.x];
  if (threadIdx.x == 0) *cursor = start + at;
}
