"""The limits on a request's grammar, which docs/structured.md states."""

MAX_GRAMMAR_LENGTH = 2**18  # This counts characters.
MAX_PROPERTIES = 2048  # The optional properties of one object in a schema.
MAX_COMPILE_SECONDS = 8
MAX_VALIDATION_SECONDS = 5
