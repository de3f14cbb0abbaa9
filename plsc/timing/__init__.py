"""Step time and memory beside PyTorch peers."""
