"""What a model is for. Each task has a module with its labels, its decoding of outputs and its metric."""
