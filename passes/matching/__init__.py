"""Finding tables, their lookups and their gradients in a program."""
