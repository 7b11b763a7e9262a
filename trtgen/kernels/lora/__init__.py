"""The kernels for served LoRA adapters: shrink (`A @ x`), and then expand (`B @` that)."""
