"""Reading a Hugging Face checkpoint as a `ModelConfig` and weights under our own names."""
