"""Text in and text out: tokenizing, incremental detokenizing and stop strings."""
