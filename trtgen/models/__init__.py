"""Checkpoints, read as a spec and named weights."""
