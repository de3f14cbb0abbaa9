"""Tables whose rows catch up on missed steps when they are read."""
