"""The ranks of a job and what passes between them."""
