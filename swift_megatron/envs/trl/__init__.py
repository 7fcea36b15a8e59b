"""Tools and environments as TRL takes them."""
