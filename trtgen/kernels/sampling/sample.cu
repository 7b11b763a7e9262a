// The kernels that sample a step's tokens, and that set a sequence's penalties.

struct Row {
  int position;  // of the token to sample, or 0 for a row that only pads the step
  int result;    // its place in the ring
  int slot;
  int drafts;  // how many draft tokens come before it, or -1 if its token is the sequence's next
  int end;     // of those drafts, among the step's tokens
  int masked;
  int target;  // the token to score in place of the chosen one, or -1
  Sampler sampler;
};

static_assert(sizeof(Row) == ROW_BYTES && sizeof(Sample) == SAMPLE_BYTES &&
              sizeof(Exchange) == EXCHANGE_BYTES, "These layouts must match Python's.");

// The grid is [parts, rows], with a team for each row. `ring` is on the host.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(const Row* rows, const int* tokens, const float* logits, float* scores, Exchange* exchanges,
           Adjustment* adjustments, int* last_sampled, Sample* ring, const u32* masks) {
  const Row row = rows[blockIdx.y];
  if (!row.position) return;
  logits += u64(blockIdx.y) * VOCABULARY;
  scores += u64(blockIdx.y) * VOCABULARY;
  adjustments += u64(row.slot) * VOCABULARY;

  Team team{exchanges[blockIdx.y], 0};
  const u32* mask = row.masked ? masks + blockIdx.y * MASK_WORDS : nullptr;
  const Penalties penalties{adjustments, tokens + row.end - row.drafts, row.drafts, row.position, mask};
  int token = choose(team, logits, scores, row.sampler, penalties);
  if (token >= 0 && row.target >= 0) token = row.target;
  Sample* sample = team.leader() ? ring + row.result : nullptr;
  if (token >= 0 && row.sampler.logprobs >= 0)
    write_logprobs(team, logits, row.sampler.logprobs, token, sample);
  if (!sample) return;

  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  sample->nanoseconds = now;
  sample->token = token;
  if (row.drafts >= 0) return;
  const int next = max(token, 0);  // steps that are already queued must get a real token
  last_sampled[row.slot] = next;
  if (row.sampler.adjusts) adjustments[next].seen = counted(adjustments[next].seen);
}

// The grid is [words / THREADS, rows], so that all masks cross the bus at once.
extern "C" __global__ void __launch_bounds__(THREADS)
    fetch_masks(const Row* rows, const volatile u32* on_host, u32* masks) {
  const int word = blockIdx.x * THREADS + threadIdx.x, at = blockIdx.y * MASK_WORDS + word;
  if (rows[blockIdx.y].masked && word < MASK_WORDS) masks[at] = on_host[at];
}

// One block. `given` holds the slot, the number of tokens, and then a token, bias and seen for each.
extern "C" __global__ void __launch_bounds__(THREADS) adjust(const int* given, Adjustment* adjustments) {
  adjustments += u64(given[0]) * VOCABULARY;
  FOR_EACH_TOKEN(token) adjustments[token] = {0, 0};
  __syncthreads();
  for (int index = threadIdx.x; index < given[1]; index += THREADS) {
    const int* own = given + 2 + 3 * index;
    adjustments[own[0]] = {__int_as_float(own[1]), own[2]};
  }
}
