"""One file for each model family, named after its `model_type`."""
