"""Proposing draft tokens for speculative decoding. `core/speculation.py` decides when."""
