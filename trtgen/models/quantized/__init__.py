"""Reading quantized checkpoints. Each format has a file that reads it as `Packed` matrices."""
