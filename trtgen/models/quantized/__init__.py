"""Quantized checkpoints. Each format is one file, which reads it as `Packed` matrices."""
