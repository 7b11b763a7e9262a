"""The Responses API, without stored state."""
