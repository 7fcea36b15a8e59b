"""Columns that data preparation adds to a prompt's sample, for rewards to read."""

# The text with which the generation prompt opens the completion, such as "<think>\n".
RESPONSE_PREFIX = "response_prefix"
# Where a dataset's own column of that name waits until rewards are called.
OWN_RESPONSE_PREFIX = "response_prefix (the dataset's)"
