// Choosing a token from a row of logits, with a team of thread blocks. reference.py computes the same.
// The constants in capitals that are not defined in these files come from source.py.

struct Sampler {
  u32 seed[2];
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, logprobs, has_penalties;
};

// What to do with one row of logits.
struct Row {
  int position;  // The position of the token to sample, or 0 for a row that only pads the step.
  int result;    // The place of its sample in the ring.
  int slot;
  int in_slot;  // The position counts from the slot's length, and the slot's drafts come before it.
  int commits;  // The sampled token becomes the last one of the sequence.
  int masked;
  int target;  // The token to score in place of the chosen one, or -1.
  Sampler sampler;
};

// One token's logit bias, and its history. sampler.py describes `seen`.
struct __align__(8) TokenPenalty {
  float bias;
  int seen;
};

struct Sample {
  u64 nanoseconds;
  int token;
  float logprob;
  int top_tokens[MAX_LOGPROBS];
  float top_logprobs[MAX_LOGPROBS];
};

constexpr u64 NOT_FINITE = ~0ull;
constexpr float BANNED = -1e35f;          // This is below any score that a bias and the penalties can give.
constexpr float MASKED = -1e36f;
constexpr float MASS_UNIT = 1ull << 40;   // Probabilities are summed in fixed point.
constexpr float DEPTH_UNIT = 1ull << 26;  // 32 bits reach 64 nats below the best score, and noise spans 48.

#define FOR_EACH_TOKEN(t) \
  _Pragma("unroll 8")     \
  for (int t = blockIdx.x * THREADS + threadIdx.x; t < VOCABULARY; t += gridDim.x * THREADS)

// Pack a score and its token into one integer, which is largest for the best score and lowest token.
__device__ u64 ranked(float score, int token) {
  u32 bits = __float_as_uint(score + 0.0f);
  return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~u32(token);
}

__device__ int token_of(u64 rank) { return ~u32(rank); }

__device__ float score_of(u64 rank) {
  u32 bits = rank >> 32;
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

constexpr u64 GOLDEN = 0x9E3779B97F4A7C15;

__device__ u64 mix(u64 x) {
  x += GOLDEN;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

__device__ float gumbel(u64 key, int token) {
  float uniform = fminf((mix(key + GOLDEN * token) | 1) * 0x1p-64f, 1 - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

// Return `seen` after the token was generated once more. That also lifts its ban.
__device__ int counted(int seen) { return max(seen, seen & 1) + 2; }

__device__ void count_token(TokenPenalty* penalties, int token) { penalties[token].seen = counted(penalties[token].seen); }

// What the sampler knows of the sequence that a row of logits belongs to.
struct RowContext {
  const TokenPenalty* penalties;
  const int* drafts;  // The draft tokens before the row count as generated.
  int num_drafts;
  int position;     // The position of the token to sample.
  const u32* mask;  // This is null if every token is allowed.

  __device__ float apply(const Sampler& sampler, float logit, int token) const {
    if (mask && !(mask[token / 32] >> token % 32 & 1)) return MASKED;
    auto [bias, seen] = penalties[token];
    for (int index = 0; index < num_drafts; index++)
      if (drafts[index] == token) seen = counted(seen);
    if (position < -(seen >> 1)) return BANNED;
    float score = logit + bias;
    if (seen > 0 || seen & 1)
      score = score > 0 ? score / sampler.repetition_penalty : score * sampler.repetition_penalty;
    if (seen > 1) score -= (seen >> 1) * sampler.frequency_penalty + sampler.presence_penalty;
    return score;
  }
};

// A score's depth is how far it lies below the best one, in fixed point. The conversion saturates.
__device__ u32 depth_of(float score) { return __float2uint_rz(-score * DEPTH_UNIT); }

// Find the cutoff of top-k or top-p with a radix search, so that nothing is sorted. Among the tokens
// no deeper than `deepest`, return the least depth at which their weights add up to `goal(total weight)`.
// Each pass builds a histogram and settles one byte of that depth.
template <class Score, class Weigh, class Goal>
__device__ u32 cutoff(Team& team, Score score, u32 deepest, Weigh weigh, Goal goal) {
  __shared__ u64 bins[BINS], remaining;
  __shared__ u32 found;
  u32 prefix = 0;
  u64 wanted = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < BINS) bins[threadIdx.x] = 0;
    __syncthreads();
    FOR_EACH_TOKEN(token) {
      const float token_score = score(token);
      u32 depth = depth_of(token_score);
      if (depth > deepest || (depth ^ prefix) >> shift >= BINS) continue;
      // These are two native 32-bit atomics, because a 64-bit one on shared memory is a loop.
      u64 weight = weigh(token_score);
      u32* bin = (u32*)&bins[depth >> shift & BINS - 1];
      u32 low = weight;
      u32 high = weight >> 32;
      if (low) high += atomicAdd(bin, low) > ~low;
      if (high) atomicAdd(bin + 1, high);
    }
    __syncthreads();
    u64 own = team.across_blocks(bins[threadIdx.x % BINS], BINS, Sum());
    u64 prefix_sum = own;  // This becomes the sum of the warp's bins up to this one.
    for (int step = 1; step < 32; step *= 2) {
      u64 before = __shfl_up_sync(~0u, prefix_sum, step);
      if (threadIdx.x % 32 >= step) prefix_sum += before;
    }
    if (threadIdx.x % 32 == 31) bins[threadIdx.x / 32] = prefix_sum;
    __syncthreads();
    if (threadIdx.x < BINS) {
      u64 above = prefix_sum - own, total = 0;
      for (int warp = 0; warp < BINS / 32; warp++) {
        if (warp == threadIdx.x / 32) above += total;
        total += bins[warp];
      }
      if (shift == 24) wanted = min(max(goal(total), 1ull), total);
      if (above < wanted && wanted <= above + own) {
        found = threadIdx.x;
        remaining = wanted - above;
      }
    }
    __syncthreads();
    prefix |= found << shift;
    wanted = remaining;
  }
  return prefix;
}

__device__ int sample_token(Team& team, const Sampler& sampler, const float* scores, float best, u64 position) {
  const auto score = [=, temperature = sampler.temperature](int token) { return (scores[token] - best) / temperature; };
  u32 deepest = ~0u;
  if (sampler.top_k > 0)
    deepest = cutoff(team, score, deepest, [](float) { return 1ull; },
                     [&](u64) { return u64(sampler.top_k); });
  if (sampler.top_p < 1)
    deepest = cutoff(team, score, deepest, [](float token_score) { return u64(expf(token_score) * MASS_UNIT); },
                     [&](u64 total) { return u64(ceil(double(sampler.top_p) * total)); });
  deepest = min(deepest, depth_of(logf(sampler.min_p)));

  u64 seed = u64(sampler.seed[1]) << 32 | sampler.seed[0];
  const u64 noise_key = mix(mix(seed) + GOLDEN * position);
  u64 winner = 0;
  FOR_EACH_TOKEN(token) {
    const float token_score = score(token);
    if (depth_of(token_score) <= deepest) winner = max(winner, ranked(token_score + gumbel(noise_key, token), token));
  }
  return token_of(team.reduce(winner, Max()));
}

// Log-probabilities come from the model's own logits, before any penalty, temperature or filter.
__device__ void write_logprobs(Team& team, const float* logits, int count, int chosen, Sample* sample) {
  u64 previous = ~0ull;
  u64 first = 0, second = 0;  // Each thread keeps its two best tokens, so it seldom has to search again.
  float normalizer;
  for (int place = 0; place < max(count, 1); place++) {
    if (place == 0 || (first == previous && !second)) {
      first = 0;
      FOR_EACH_TOKEN(token) {
        u64 rank = ranked(logits[token], token);
        if (rank >= previous) continue;
        second = max(second, min(first, rank));
        first = max(first, rank);
      }
    } else if (first == previous) {
      first = second;
      second = 0;
    }
    previous = team.reduce(first, Max());
    if (place == 0) {
      u64 mass = 0;
      FOR_EACH_TOKEN(token) mass += u64(expf(logits[token] - score_of(previous)) * MASS_UNIT);
      normalizer = score_of(previous) + logf(team.reduce(mass, Sum()) / MASS_UNIT);
    }
    if (sample) {
      sample->top_tokens[place] = token_of(previous);
      sample->top_logprobs[place] = score_of(previous) - normalizer;
    }
  }
  if (sample) sample->logprob = logits[chosen] - normalizer;
}

// Return the token for the context's position, or -1 if a logit is not finite.
__device__ int choose(Team& team, const float* __restrict__ logits, float* __restrict__ scores,
                      const Sampler& sampler, const RowContext& context) {
  const bool greedy = !(sampler.temperature > 0);
  u64 best = 0;
  FOR_EACH_TOKEN(token) {
    const float logit = logits[token];
    const float score = sampler.has_penalties ? context.apply(sampler, logit, token) : logit;
    if (!greedy && sampler.has_penalties) scores[token] = score;
    best = max(best, isfinite(logit) && isfinite(score) ? ranked(score, token) : NOT_FINITE);
  }
  best = team.reduce(best, Max());
  if (best == NOT_FINITE) return -1;
  if (greedy) return token_of(best);
  return sample_token(team, sampler, sampler.has_penalties ? scores : logits, score_of(best), context.position);
}
