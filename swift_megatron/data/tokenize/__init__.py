"""From rows to token samples."""
