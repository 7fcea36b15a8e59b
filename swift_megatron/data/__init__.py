"""From users' files to planned batches."""
