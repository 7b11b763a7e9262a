// Draws each row's next token and writes it where the engine reads it.

struct Control {
  u32 live_rows, ring_index, finished_rows;
};

// The rows that a step runs on. `ring` is on the host.
struct Rows {
  Sampler* samplers;
  i64 *tokens, *positions;
  Control* control;
  Draw (*ring)[MOST_DRAWS];

  __device__ int live(int at_most) const { return min(at_most, control->live_rows); }

  __device__ Draw* draws() const { return ring[control->ring_index]; }

  // In place of -1 it keeps 0, which is safe to feed to the steps that are already queued.
  __device__ void keep(int row, int token, i64 position) const {
    Sampler& sampler = samplers[row];
    tokens[row] = token = max(token, 0);
    positions[row] = min(position, MAX_CONTEXT - 1ll);
    if (position < HISTORY) sampler.history[position] = token;
    if (sampler.adjusts) sampler.seen[token] += 2;
  }

  // Stamps a row's first draw. The last of `count` rows turns the ring.
  __device__ void finish(Draw* first, int count) const {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    first->nanoseconds = now;
    if (atomicInc(&control->finished_rows, count - 1) == count - 1)
      control->ring_index = ((first - ring[0]) / MOST_DRAWS + 1) % RING;
  }
};

// A row of logits, and the room to work on it, for each team.
struct Logits {
  const float* logits;
  float* scores;
  Exchange* exchanges;

  __device__ int choose(const Sampler& sampler, Proposed proposed, i64 position, Draw* draw) const {
    const u64 start = u64(blockIdx.y) * VOCABULARY;
    return ::choose(logits + start, scores + start, exchanges[blockIdx.y], sampler, proposed, position, draw);
  }
};

// The grid is [parts, rows]. `fed` holds the position of the token that each row was just fed.
extern "C" __global__ void __launch_bounds__(THREADS) sample(Rows rows, Logits logits, const i64* fed) {
  const int row = blockIdx.y, live = rows.live(gridDim.y);
  if (row >= live) return;
  const i64 position = fed[row] + 1;
  Draw* draw = rows.draws() + row;
  const int token = logits.choose(rows.samplers[row], {}, position, draw);
  if (!Team::leader()) return;
  rows.keep(row, token, position);
  rows.finish(draw, live);
}
