"""The files of a model folder or a checkpoint."""
