"""Text in and text out: tokenizing, chat templates, detokenizing, and parsing answers."""
