"""transformers' `TrainerCallback`s in the training loop."""
