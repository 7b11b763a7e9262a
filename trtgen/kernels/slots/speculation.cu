// The kernels of speculative decoding: accepting drafts, and proposing the next ones.
// reference.py computes the same. VOCABULARY counts the tokens that both models have.

// One span of the step.
struct SpanRecord {
  int num_tokens;  // This is 0 in a record that only pads the step.
  int first_token;
  int slot;
  int block_table;   // The offset of its table among the step's block tables.
  int next_token;    // The token that follows a prompt chunk, or -1 if that token is sampled.
  int verifies;      // Its tokens after the first are drafts.
  int proposal;  // Its index among the step's proposals, or -1.
};

// One sequence that gets new drafts.
struct Proposal {
  int active;  // This is 0 in a record that only pads the step.
  int slot;
  int block_table;
  Sampler sampler;
};

// A slot's drafts as the host sees them.
struct PublishedDrafts {
  int count;
  int tokens[MAX_DRAFTS];
};

static_assert(sizeof(SpanRecord) == SPAN_BYTES && sizeof(Proposal) == PROPOSAL_BYTES,
              "These layouts must match Python's.");

// A draft is accepted if it equals the token that was sampled for its position. So the text is that
// of plain decoding. Return the number of accepted drafts, and leave the sequence's new end in its slot.
__device__ int accept_drafts(const SpanRecord& span, const Row& first_row, const int* tokens, const int* sampled,
                             int position, Slot& slot, TokenPenalty* penalties, Sample* ring) {
  const int lane = threadIdx.x;
  const bool in_span = lane < span.num_tokens;
  const int token = in_span ? sampled[lane] : -1;
  const bool confirms_draft = lane + 1 < span.num_tokens && lane < slot.num_drafts && token == tokens[lane + 1];
  const int num_accepted = __ffs(~__ballot_sync(~0u, confirms_draft)) - 1;

  if (in_span && lane > num_accepted) ring[first_row.result + lane].token = REJECTED;
  if (lane == num_accepted) {
    slot.length = position + num_accepted + 1;
    slot.tokens[0] = max(token, 0);  // Steps that are already queued must get a real token.
  }
  if (lane == 0 && first_row.sampler.has_penalties) {
    for (int index = 0; index <= num_accepted; index++) count_token(penalties, max(sampled[index], 0));
  }
  return num_accepted;
}

// A block takes a span. It also writes the drafter's input: each token, or with `shift` the one after it.
extern "C" __global__ void accept(const SpanRecord* spans, const int* tokens, const int* positions, const Row* rows,
                                  const int* sampled, Slot* slots, TokenPenalty* penalties, Sample* ring,
                                  int* drafter_tokens, int* last_rows, u64 shift) {
  const SpanRecord span = spans[blockIdx.x];
  if (!span.num_tokens) return;
  tokens += span.first_token;
  sampled += span.first_token;  // In a step that verifies, each token has a row of logits.
  Slot& slot = slots[span.slot];

  for (int index = threadIdx.x; index < span.num_tokens; index += blockDim.x) {
    int token;
    if (shift && span.verifies) token = sampled[index];
    else if (index + shift < span.num_tokens) token = tokens[index + shift];
    else token = span.next_token >= 0 ? span.next_token : slot.tokens[0];
    drafter_tokens[span.first_token + index] = min(max(token, 0), VOCABULARY - 1);
  }

  if (threadIdx.x >= 32) return;
  int last = span.num_tokens - 1;
  if (span.verifies) {
    TokenPenalty* own_penalties = penalties + u64(span.slot) * TARGET_VOCABULARY;
    last = accept_drafts(span, rows[span.first_token], tokens, sampled, positions[span.first_token], slot,
                         own_penalties, ring);
  }
  if (threadIdx.x == 0 && span.proposal >= 0) last_rows[span.proposal] = span.first_token + last;
}

// The inputs of one pass of the drafter. A block takes a sequence, and a thread one of its tokens.
extern "C" __global__ void prepare_proposal(const Proposal* proposals, int* tokens, int* positions, const Slot* slots,
                                            u64 slot_index, u64 shift, u64 mask_token) {
  const Proposal proposal = proposals[blockIdx.x];
  const Slot& slot = slots[proposal.slot];
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  const int token = threadIdx.x ? mask_token : min(slot.tokens[slot_index], VOCABULARY - 1);
  tokens[row] = proposal.active ? token : 0;
  positions[row] = proposal.active ? slot.length + slot_index - shift + threadIdx.x : 0;
}

// The grid is [blocks of a team, rows of logits]. A draft is drawn with the noise that the target
// will use for the same position, so the two agree as often as their logits allow.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample_drafts(const Proposal* proposals, const float* logits, float* scores, Exchange* exchanges,
                  const TokenPenalty* penalties, Slot* slots, PublishedDrafts* published, u64 first_index,
                  u64 rows_per_sequence) {
  const Proposal proposal = proposals[blockIdx.y / rows_per_sequence];
  const int slot_index = first_index + blockIdx.y % rows_per_sequence;
  if (!proposal.active || slot_index == 0) return;
  Slot& slot = slots[proposal.slot];

  Team team{exchanges[blockIdx.y], 0};
  const RowContext context{
      penalties + u64(proposal.slot) * TARGET_VOCABULARY,
      slot.tokens + 1,
      int(first_index) - 1,  // Only drafts from earlier passes are known.
      slot.length + slot_index,
      nullptr,
  };
  const float* own_logits = logits + u64(blockIdx.y) * LOGITS_WIDTH;
  const int token = max(choose(team, own_logits, scores + u64(blockIdx.y) * VOCABULARY, proposal.sampler, context), 0);
  if (!team.leader()) return;
  slot.tokens[slot_index] = token;
  published[proposal.slot].tokens[slot_index - 1] = token;
  const bool is_last_row = blockIdx.y % rows_per_sequence == rows_per_sequence - 1;
  if (is_last_row) published[proposal.slot].count = slot.num_drafts = slot_index;
}

// The n-gram drafter's cache holds the token at each position, in the blocks of the KV cache.
__device__ int cache_index(const int* block_table, int position) {
  return block_table[position / BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE;
}

// A block takes a span.
extern "C" __global__ void store_tokens(const SpanRecord* spans, const int* tokens, const int* positions,
                                        const int* block_tables, int* cache) {
  const SpanRecord span = spans[blockIdx.x];
  for (int index = threadIdx.x; index < span.num_tokens; index += blockDim.x) {
    const int row = span.first_token + index;
    cache[cache_index(block_tables + span.block_table, positions[row])] = tokens[row];
  }
}

// A block takes a sequence. It finds the latest of the longest earlier copies of the text's end,
// and proposes what followed that copy.
extern "C" __global__ void __launch_bounds__(THREADS)
    match_ngrams(const Proposal* proposals, const int* block_tables, const int* cache, Slot* slots,
                 PublishedDrafts* published, u64 num_drafts) {
  const Proposal proposal = proposals[blockIdx.x];
  if (!proposal.active) return;
  Slot& slot = slots[proposal.slot];
  const int last = slot.length;
  const auto token_at = [&](int position) {
    return position == last ? slot.tokens[0] : cache[cache_index(block_tables + proposal.block_table, position)];
  };

  __shared__ int suffix[LONGEST_MATCH];  // The text's last tokens, backwards.
  __shared__ u64 best;                   // A match's length, and then the position behind it.
  if (threadIdx.x < LONGEST_MATCH) suffix[threadIdx.x] = int(threadIdx.x) <= last ? token_at(last - threadIdx.x) : -1;
  if (threadIdx.x == 0) best = 0;
  __syncthreads();

  u64 own_best = 0;
  for (int end = threadIdx.x; end < last; end += THREADS) {
    int length = 0;
    while (length < LONGEST_MATCH && length <= end && token_at(end - length) == suffix[length]) length++;
    if (length) own_best = max(own_best, u64(length) << 32 | u32(end + 1));
  }
  if (own_best) atomicMax(&best, own_best);
  __syncthreads();

  // A copy that reaches the end of the text goes on repeating itself.
  const int start = u32(best);
  if (threadIdx.x < num_drafts) {
    const int token = token_at(start + threadIdx.x % (last + 1 - start));
    slot.tokens[1 + threadIdx.x] = token;
    published[proposal.slot].tokens[threadIdx.x] = token;
  }
  if (threadIdx.x == 0) published[proposal.slot].count = slot.num_drafts = best >> 32 >= SHORTEST_MATCH ? num_drafts : 0;
}
