// The kernels that sample a step's tokens, and that store a sequence's penalties and masks.

static_assert(sizeof(Row) == ROW_BYTES && sizeof(Sample) == SAMPLE_BYTES &&
              sizeof(Exchange) == EXCHANGE_BYTES, "These layouts must match Python's.");

// The grid is [blocks of a team, rows of logits]. `ring` is on the host, and `sampled` gets the
// same tokens on the device.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(const Row* rows, const float* logits, float* scores, Exchange* exchanges, TokenPenalty* penalties,
           Slot* slots, Sample* ring, int* sampled, const u32* masks) {
  const Row row = rows[blockIdx.y];
  if (!row.position) return;
  logits += u64(blockIdx.y) * VOCABULARY;
  scores += u64(blockIdx.y) * VOCABULARY;
  penalties += u64(row.slot) * VOCABULARY;
  Slot& slot = slots[row.slot];

  // Every block reads the slot here, before the team meets. The leader writes it only afterwards.
  const RowContext context{
      penalties,
      slot.tokens + 1,
      row.in_slot ? row.position - 1 : 0,
      row.in_slot ? row.position + slot.length : row.position,
      row.masked ? masks + blockIdx.y * MASK_WORDS : nullptr,
  };
  Team team{exchanges[blockIdx.y], 0};
  int token = choose(team, logits, scores, row.sampler, context);
  if (token >= 0 && row.target >= 0) token = row.target;
  Sample* sample = team.leader() ? ring + row.result : nullptr;
  if (token >= 0 && row.sampler.logprobs >= 0)
    write_logprobs(team, logits, row.sampler.logprobs, token, sample);
  if (!sample) return;

  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  sample->nanoseconds = now;
  sample->token = token;
  sampled[blockIdx.y] = token;
  if (!row.commits) return;
  slot.length = context.position;
  slot.tokens[0] = max(token, 0);  // Steps that are already queued must get a real token.
  if (row.sampler.has_penalties) count_token(penalties, max(token, 0));
}

// The grid is [words of a mask / THREADS, rows], so that all masks cross the bus at once.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_masks(const Row* rows, const volatile u32* on_host, u32* masks) {
  const int word = blockIdx.x * THREADS + threadIdx.x;
  const int index = blockIdx.y * MASK_WORDS + word;
  if (rows[blockIdx.y].masked && word < MASK_WORDS) masks[index] = on_host[index];
}

// It runs as one block. `given` holds the slot and the number of tokens, and then three words for
// each token: its id and its TokenPenalty.
extern "C" __global__ void __launch_bounds__(THREADS) store_penalties(const int* given, TokenPenalty* penalties) {
  penalties += u64(given[0]) * VOCABULARY;
  FOR_EACH_TOKEN(token) penalties[token] = {0, 0};
  __syncthreads();
  for (int index = threadIdx.x; index < given[1]; index += THREADS) {
    const int* entry = given + 2 + 3 * index;
    penalties[entry[0]] = {__int_as_float(entry[1]), entry[2]};
  }
}
