"""One training step: backward, update and the pipeline of passes."""
