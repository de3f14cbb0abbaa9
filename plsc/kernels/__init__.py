"""Native operators, built on first use, and the passes that put them into a program."""
