"""One step of the model: its batch, its output, and the stages that both executors run."""
