"""An HTTP server with OpenAI's API, on a Generator's public methods."""
