"""From the words of a command to a config, and from the flags to their help."""
