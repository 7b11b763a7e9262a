"""The routes /tokenize and /detokenize, with the fields that vLLM gives them."""
