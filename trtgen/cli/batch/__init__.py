"""`trtgen generate` with many prompts: reading them, running them and writing their results."""
