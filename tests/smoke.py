"""The GPU's smoke set, which `pytest -m smoke` runs. It needs no download.

It reaches every kernel, every weight format and the server. Each entry is a regular expression for
the ids of tests that need a GPU.
"""

SMOKE_SET = [
    # The kernels against their references, in this card's code and in that for an RTX 3090.
    r"test_attention.py::test_a_mixed_step_on_the_gpu.*-(llama-float16|sinks-and-gate-bfloat16)",
    r"test_attention.py::test_verifying_on_the_gpu.*-(llama|sliding)-float16",
    r"test_attention.py::test_the_kernels_for_draft_heads_on_the_gpu",
    r"test_quantized_kv_cache.py::test_on_the_gpu.*-llama-float16",
    r"test_kv_cache_dtype.py::test_decoding_drafts_and_cached_prefixes",
    r"test_delta.py::.*-delta1-bfloat16",
    r"test_matmul.py::test_matmuls_on_the_gpu\[own-code",
    r"test_matmul.py::test_matmuls_on_the_gpu\[sm_86-code-(int8|uint4-zeros|e4m3-blocks|nvfp4)\]",
    r"test_matmul.py::test_nvfp4_for_one_token_on_the_gpu",
    r"test_matmul.py::test_experts_on_the_gpu.*-(plain-1-1|e2m1-50-64|nvfp4-1-1)",
    r"test_w8a8.py::test_w8a8_on_the_gpu\[own-code",
    r"test_w8a8.py::test_w8a8_experts_on_the_gpu\[own-code-fp8-blocks\]",
    r"test_fp8_dynamic.py::test_only_large_steps_round_their_activations\[cuda-llama",
    r"test_an_executor_samples_what_numpy_samples\[cuda-128256",
    # Whole models, in each weight format and with each kind of layer.
    r"test_int8.py::test_all_steps_use_the_same_weights\[cuda-llama",
    r"test_packed.py::test_all_steps_give_the_logits.*\[cuda-(int4|fp8|act-order|mxfp4|nvfp4|input)",
    r"test_released_formats.py::.*format1/llama-int8",
    r"test_special_families.py::test_the_default_dtype\[cuda-qwen3_5_text",
    r"test_cuda.py::test_a_full_queue_of_scoring_steps",
    r"test_cuda.py::test_the_low_power_lowering",
    r"test_a_merged_onnx_file_stays_exact_after_a_16_bit_engine",
    # New weights, sleeping, and the embedding in host memory.
    r"test_live_weights.py::test_derived_tables_and_a_host_embedding",
    r"test_live_weights.py::test_a_sleeping_generator",
    # LoRA adapters.
    r"test_lora.py::test_lora_on_the_gpu\[own-code-float16",
    r"test_logits.py::test_prompts_and_lone_tokens\[cuda-llama",
    r"adapters/test_generation.py::test_mixed_batches\[cuda-1",
    # Images: the kernels, deepstack with M-RoPE, and attention within an image.
    r"test_images.py::test_the_kernels_for_images_on_the_gpu\[own-code",
    r"test_families.py::test_the_gpus_graphs_in_16_bits\[cuda-(qwen3_vl|gemma4-large)-",
    # Speculative decoding, and the server.
    r"test_drafters.py::test_mixed_requests_get_the_plain_tokens\[cuda-\w+-4",
    r"test_drafters.py::test_the_device_matches_ngrams",
    r"test_drafts.py::test_draft_logits_are_those_of_the_makers",
    r"test_combinations.py::test_grammars_hold_for_drafts\[cuda-dflash",
    r"test_lifecycle.py::test_a_server_that_speculates",
]
