"""The host's bookkeeping for the paged KV cache: block allocation and prefix caching."""
