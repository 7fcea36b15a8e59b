"""Teachers, and the batches on which a student learns from them."""
