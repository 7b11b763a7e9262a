"""The arguments of transformers' `generate` that trtgen does not apply, and what to do instead.

Callers pass them out of habit, and checkpoints store them in generation_config.json.
"""

from typing import Any, NamedTuple

# These change no token, or do so only together with one of `UNSUPPORTED`.
HARMLESS = frozenset(
    (
        *("pad_token_id", "decoder_start_token_id", "transformers_version"),
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
        *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
        *("renormalize_logits", "remove_invalid_values"),
        *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
        *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "use_mtp"),
        *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
        *("target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
        "speculation_type",
    )
)


class Unsupported(NamedTuple):
    advice: str
    off: Any = None  # With this value the argument does nothing, and so it is accepted.


_SEARCH = "trtgen decodes greedily, or samples if it is given a temperature."
_FILTER = "The filters here are top_k, top_p and min_p."
_REPEATS = "Use repetition_penalty, presence_penalty or frequency_penalty."
_BIAS = "logit_bias raises, lowers or bans single tokens."
_CONSTRAINTS = "json_schema, regex, choices or grammar constrains an answer."
_NOTHING = "trtgen has nothing like it."

UNSUPPORTED = {
    "max_length": Unsupported("Use max_new_tokens, which does not count the prompt."),
    "max_time": Unsupported("Use stream, and leave the loop when the time is up."),
    "num_return_sequences": Unsupported("Use n.", 1),
    "num_beams": Unsupported(_SEARCH, 1),
    "penalty_alpha": Unsupported(_SEARCH, 0),
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids"), Unsupported(_SEARCH)),
    "typical_p": Unsupported(_FILTER, 1),
    "top_h": Unsupported(_FILTER),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), Unsupported(_FILTER, 0)),
    "no_repeat_ngram_size": Unsupported(_REPEATS, 0),
    "encoder_no_repeat_ngram_size": Unsupported(_REPEATS, 0),
    "encoder_repetition_penalty": Unsupported(_REPEATS, 1),
    "bad_words_ids": Unsupported("Use bad_words, which takes the words as text.", []),
    "sequence_bias": Unsupported(_BIAS, []),
    "forced_bos_token_id": Unsupported("Add that token to a prompt that has only one."),
    "forced_eos_token_id": Unsupported('An answer that is cut off has the finish_reason "length".'),
    "exponential_decay_length_penalty": Unsupported("Give the end token a logit_bias."),
    "guidance_scale": Unsupported(_NOTHING, 1),
    "token_healing": Unsupported(_NOTHING, False),
    **dict.fromkeys(("watermarking_config", "assistant_ensemble_weight"), Unsupported(_NOTHING)),
}

# A caller may not pass these. A checkpoint either cannot store them, or trtgen follows its value.
ELSEWHERE = {
    "min_length": Unsupported("Use min_new_tokens, which does not count the prompt.", 0),
    "stop_strings": Unsupported("Pass them as stop."),
    "bos_token_id": Unsupported("Pass that token as the prompt, in place of an empty one."),
    "return_dict_in_generate": Unsupported("Leave it out: generate returns a Result.", False),
    **dict.fromkeys(
        ("output_scores", "output_logits"),
        Unsupported("Use logprobs, or Generator.logits for the whole vocabulary.", False),
    ),
    **dict.fromkeys(("output_attentions", "output_hidden_states"), Unsupported(_NOTHING, False)),
    **dict.fromkeys(
        ("inputs", "input_ids", "attention_mask"),
        Unsupported("Pass the tokenizer's whole output as the prompt, without **."),
    ),
    "generation_config": Unsupported("Pass its fields as options."),
    "streamer": Unsupported("Loop over Generator.stream."),
    "stopping_criteria": Unsupported("Use stop or stop_token_ids, or leave a stream's loop."),
    "logits_processor": Unsupported(f"{_BIAS} {_CONSTRAINTS}"),
    "prefix_allowed_tokens_fn": Unsupported(_CONSTRAINTS),
    "assistant_model": Unsupported("Give the Generator a draft model as speculate."),
    "past_key_values": Unsupported("Pass the whole prompt: the Generator reuses its KV cache."),
    "tokenizer": Unsupported("Leave it out: the Generator has its own."),
    "synced_gpus": Unsupported("Leave it out: a Generator runs on one GPU.", False),
    **dict.fromkeys(
        ("inputs_embeds", "negative_prompt_ids", "negative_prompt_attention_mask"),
        Unsupported(_NOTHING),
    ),
    "custom_generate": Unsupported(_SEARCH),
}


def advice(name: str, value: object) -> str | None:
    """Say what to do in place of an argument in `NAMES`. Return None if it changes nothing."""
    if name in HARMLESS or value is None:
        return None
    argument = UNSUPPORTED.get(name) or ELSEWHERE[name]
    # The type is checked first, as comparing a tensor gives no bool.
    if isinstance(value, int | float | list) and value == argument.off:
        return None
    return argument.advice


NAMES = HARMLESS | UNSUPPORTED.keys() | ELSEWHERE.keys()
