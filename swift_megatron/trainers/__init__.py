"""One trainer per objective."""
