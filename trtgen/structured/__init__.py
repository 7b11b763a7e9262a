"""Structured output: schemas, grammars and the token masks that enforce them."""
