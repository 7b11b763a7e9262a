"""From a prompt to a request: tokenizing, chat templates and checking options."""
