// Proposing tokens, and accepting those that a row would have drawn. cpu/proposer.py is the reference.

constexpr int WIDTH = 1 + PROPOSALS;

struct Trial {
  i64 tokens[TRIAL_ITEMS];  // for each row its latest token, and then its proposals
  i64 positions[TRIAL_ITEMS];
  i64 drawn[TRIAL_ITEMS];  // after each of `tokens`
  i64 draft_tokens[TRIAL_ITEMS], draft_positions[TRIAL_ITEMS], draft_last[TRIAL_ITEMS];

  __device__ Proposed proposed(int row, int count) const { return {tokens + row * WIDTH + 1, count}; }

  // Only an idle row can be too near the end of its cache.
  __device__ void start(const Rows& rows, int row) {
    tokens[row * WIDTH] = rows.tokens[row];
    positions[row] = min(rows.positions[row], i64(CAPACITY - WIDTH));
  }
};

// A block for each row. It proposes what followed the latest of the longest matches of the row's end.
extern "C" __global__ void __launch_bounds__(THREADS) look_up(Rows rows, Trial* trial) {
  __shared__ u64 best;
  const int row = blockIdx.x, last = rows.positions[row], *history = rows.samplers[row].history;
  if (threadIdx.x == 0) best = 0, trial->start(rows, row);
  __syncthreads();
  for (int end = threadIdx.x; end < last; end += THREADS) {
    int length = 0;
    while (length < min(LONGEST_MATCH, end + 1) && history[end - length] == history[last - length]) length++;
    if (length) atomicMax(&best, u64(length) << 32 | end + 1);
  }
  __syncthreads();
  const int next = u32(best);
  if (threadIdx.x < PROPOSALS)
    trial->tokens[row * WIDTH + 1 + threadIdx.x] = history[next + threadIdx.x % (last + 1 - next)];
}

// A block of DRAFT_CHUNK threads for each row. It gives the draft tokens, up to `behind` the last.
extern "C" __global__ void recall(Rows rows, Trial* trial, i64 behind) {
  const int row = blockIdx.x, last = max(rows.positions[row] - behind, 0ll);
  const int start = max(0, last + 1 - DRAFT_CHUNK), position = min(start + int(threadIdx.x), last);
  trial->draft_tokens[row * DRAFT_CHUNK + threadIdx.x] = rows.samplers[row].history[position];
  if (threadIdx.x) return;
  trial->start(rows, row);
  trial->draft_positions[row] = start;
  trial->draft_last[row] = last - start;
}

// The grid is [parts, rows]. The draft draws with the row's own noise, and so often draws the same.
extern "C" __global__ void __launch_bounds__(THREADS)
    propose(Rows rows, Logits logits, Trial* trial, i64 index) {
  const int row = blockIdx.y;
  const i64 position = trial->positions[row] + 1 + index;
  int token = 0;
  if (row < rows.live(gridDim.y))
    token = logits.choose(rows.samplers[row], trial->proposed(row, index), position, nullptr);
  if (!Team::leader()) return;
  trial->tokens[row * WIDTH + 1 + index] = trial->draft_tokens[row] = max(token, 0);
  trial->draft_positions[row] = min(position, MAX_CONTEXT - 1ll);
}

// The grid is [parts, rows * WIDTH]. Each team draws as if the proposals before it were accepted.
extern "C" __global__ void __launch_bounds__(THREADS) judge(Rows rows, Logits logits, Trial* trial) {
  const int row = blockIdx.y / WIDTH, index = blockIdx.y % WIDTH;
  if (row >= rows.live(gridDim.y)) return;
  const i64 position = trial->positions[row] + 1 + index;
  Draw* draw = rows.draws() + blockIdx.y;
  const int token = logits.choose(rows.samplers[row], trial->proposed(row, index), position, draw);
  if (Team::leader()) trial->drawn[blockIdx.y] = token;
}

// A block of one thread for each row.
extern "C" __global__ void accept(Rows rows, const Trial* trial) {
  const int row = blockIdx.x, live = rows.live(gridDim.x);
  if (row >= live) return;
  const i64 *fed = trial->tokens + row * WIDTH, *drawn = trial->drawn + row * WIDTH;
  int count = 0;
  do rows.keep(row, drawn[count], trial->positions[row] + 1 + count);
  while (++count < WIDTH && fed[count] == drawn[count - 1]);
  Draw* draws = rows.draws() + row * WIDTH;
  if (count < WIDTH) draws[count].token = REJECTED;
  rows.finish(draws, live);
}
