"""The sources of draft tokens for speculative decoding. Each adds its ops to a step."""
