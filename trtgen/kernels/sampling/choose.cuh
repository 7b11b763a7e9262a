// How a team chooses a token from a row of logits. reference.py computes the same.
// The constants in capitals that are not defined in these files come from layout.py.

struct Sampler {
  u32 seed[2];
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, logprobs, adjusts;
};

// sampler.py describes `seen`.
struct __align__(8) Adjustment {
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
constexpr float BANNED = -1e35f;          // below any score that a bias and the penalties can give
constexpr float MASKED = -1e36f;
constexpr float MASS_UNIT = 1ull << 40;   // probabilities are summed in fixed point
constexpr float DEPTH_UNIT = 1ull << 26;  // 32 bits reach 64 nats below the best; noise spans 48

#define FOR_EACH_TOKEN(t) \
  _Pragma("unroll 8")     \
  for (int t = blockIdx.x * THREADS + threadIdx.x; t < VOCABULARY; t += gridDim.x * THREADS)

// A score and its token as one integer, which is largest for the best score and lowest token.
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

// A token that is generated is banned no longer.
__device__ int counted(int seen) { return max(seen, seen & 1) + 2; }

// A sequence's mask, biases, bans and penalties. The drafts before `position` count as generated.
struct Penalties {
  const Adjustment* adjustments;
  const int* drafts;
  int count, position;
  const u32* mask;  // or null

  __device__ float apply(const Sampler& sampler, float logit, int token) const {
    if (mask && !(mask[token / 32] >> token % 32 & 1)) return MASKED;
    auto [bias, seen] = adjustments[token];
    for (int index = 0; index < count; index++)
      if (drafts[index] == token) seen = counted(seen);
    if (position < -(seen >> 1)) return BANNED;
    float score = logit + bias;
    if (seen > 0 || seen & 1)
      score = score > 0 ? score / sampler.repetition_penalty : score * sampler.repetition_penalty;
    if (seen > 1) score -= (seen >> 1) * sampler.frequency_penalty + sampler.presence_penalty;
    return score;
  }
};

// How far a score lies below the best, in fixed point. The conversion saturates.
__device__ u32 depth_of(float score) { return __float2uint_rz(-score * DEPTH_UNIT); }

// The least depth at which the tokens down to it weigh `goal(total weight)`, among those no deeper
// than `deepest`. It is found a byte at a time, from a histogram each, so nothing is sorted.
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
      const float its = score(token);
      u32 depth = depth_of(its);
      if (depth > deepest || (depth ^ prefix) >> shift >= BINS) continue;
      // Two native 32-bit atomics, as a 64-bit one on shared memory is a loop.
      u64 weight = weigh(its);
      u32 *bin = (u32*)&bins[depth >> shift & BINS - 1], low = weight, high = weight >> 32;
      if (low) high += atomicAdd(bin, low) > ~low;
      if (high) atomicAdd(bin + 1, high);
    }
    __syncthreads();
    u64 own = team.across_blocks(bins[threadIdx.x % BINS], BINS, Sum());
    u64 upto = own;  // the sum of this warp's bins up to this one
    for (int step = 1; step < 32; step *= 2) {
      u64 before = __shfl_up_sync(~0u, upto, step);
      if (threadIdx.x % 32 >= step) upto += before;
    }
    if (threadIdx.x % 32 == 31) bins[threadIdx.x / 32] = upto;
    __syncthreads();
    if (threadIdx.x < BINS) {
      u64 above = upto - own, total = 0;
      for (int warp = 0; warp < BINS / 32; warp++) {
        if (warp == threadIdx.x / 32) above += total;
        total += bins[warp];
      }
      if (shift == 24) wanted = min(max(goal(total), 1ull), total);
      if (above < wanted && wanted <= above + own) found = threadIdx.x, remaining = wanted - above;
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
    deepest = cutoff(team, score, deepest, [](float its) { return u64(expf(its) * MASS_UNIT); },
                     [&](u64 total) { return u64(ceil(double(sampler.top_p) * total)); });
  deepest = min(deepest, depth_of(logf(sampler.min_p)));

  u64 seed = u64(sampler.seed[1]) << 32 | sampler.seed[0];
  u64 key = mix(mix(seed) + GOLDEN * position), winner = 0;
  FOR_EACH_TOKEN(token) {
    const float its = score(token);
    if (depth_of(its) <= deepest) winner = max(winner, ranked(its + gumbel(key, token), token));
  }
  return token_of(team.reduce(winner, Max()));
}

// From the model's own logits, before any penalty, temperature or filter.
__device__ void write_logprobs(Team& team, const float* logits, int count, int chosen, Sample* sample) {
  u64 previous = ~0ull, first = 0, second = 0;  // a thread keeps its two best, and so seldom looks again
  float normalizer;
  for (int place = 0; place < max(count, 1); place++) {
    if (place == 0 || (first == previous && !second)) {
      first = 0;
      FOR_EACH_TOKEN(token) {
        u64 rank = ranked(logits[token], token);
        if (rank < previous) second = max(second, min(first, rank)), first = max(first, rank);
      }
    } else if (first == previous) {
      first = second, second = 0;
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

// The token for the penalties' position, or -1 if a logit is not finite.
__device__ int choose(Team& team, const float* __restrict__ logits, float* __restrict__ scores,
                      const Sampler& sampler, const Penalties& penalties) {
  const bool greedy = !(sampler.temperature > 0);
  u64 best = 0;
  FOR_EACH_TOKEN(token) {
    const float logit = logits[token];
    const float score = sampler.adjusts ? penalties.apply(sampler, logit, token) : logit;
    if (!greedy && sampler.adjusts) scores[token] = score;
    best = max(best, isfinite(logit) && isfinite(score) ? ranked(score, token) : NOT_FINITE);
  }
  best = team.reduce(best, Max());
  if (best == NOT_FINITE) return -1;
  if (greedy) return token_of(best);
  return sample_token(team, sampler, sampler.adjusts ? scores : logits, score_of(best), penalties.position);
}
