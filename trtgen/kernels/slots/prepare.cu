// The first kernel of a step. It copies the step's inputs out of the host's staging buffer, and
// fills in the tokens and positions that only the slots know. See executor/cuda/staging.py.

struct Input {
  int* words;
  long long size;  // The number of words that the last step left there.
};

constexpr int TOKENS = 0, POSITIONS = 1;  // These two inputs always come first.

// It runs as one block. A packet holds the size of each input, and then the inputs themselves.
// An input with a negative size stays as it is. Zeros replace what is left of a longer input.
extern "C" __global__ void __launch_bounds__(THREADS)
    prepare(const volatile int* staging, unsigned long long ring_mask, unsigned* cursor, Input* all_inputs,
            unsigned long long num_inputs, const Slot* slots) {
  __shared__ int head[THREADS];  // Most packets cross the bus in this one trip.
  __shared__ Input inputs[MAX_INPUTS];
  const unsigned start = *cursor;
  if (threadIdx.x < num_inputs) inputs[threadIdx.x] = all_inputs[threadIdx.x];
  head[threadIdx.x] = staging[(start + threadIdx.x) & ring_mask];
  __syncthreads();

  const int* sizes = head;
  const auto read = [&](int offset) { return offset < THREADS ? head[offset] : staging[(start + offset) & ring_mask]; };
  int offset = num_inputs;

  if (sizes[TOKENS] >= 0) {
    const int end = max(sizes[TOKENS], int(inputs[TOKENS].size));
    for (int index = threadIdx.x; index < end; index += THREADS) {
      int token = index < sizes[TOKENS] ? read(offset + index) : 0;
      int position = index < sizes[POSITIONS] ? read(offset + sizes[TOKENS] + index) : 0;
      if (token < 0) {  // The token is in a slot, and its position counts from that slot's length.
        const Slot& slot = slots[~token];
        token = slot.tokens[position];
        position += slot.length;
      }
      inputs[TOKENS].words[index] = token;
      inputs[POSITIONS].words[index] = position;
    }
    offset += sizes[TOKENS] + sizes[POSITIONS];
  }

  for (int input = POSITIONS + 1; input < num_inputs; input++) {
    const int size = sizes[input];
    if (size < 0) continue;
    const int end = max(size, int(inputs[input].size));
#pragma unroll 4
    for (int index = threadIdx.x; index < end; index += THREADS)
      inputs[input].words[index] = index < size ? read(offset + index) : 0;
    offset += size;
  }

  if (threadIdx.x < num_inputs && sizes[threadIdx.x] >= 0) all_inputs[threadIdx.x].size = sizes[threadIdx.x];
  if (threadIdx.x == 0) *cursor = start + offset;
}
