"""The torch modules that a model is built from."""
