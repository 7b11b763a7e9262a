"""The engine loop, the scheduler and the KV cache manager. They know no device."""
