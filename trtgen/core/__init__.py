"""The engine loop, the scheduler and the KV cache manager. They are the same on every device."""
