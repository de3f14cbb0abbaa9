"""Comparing the real Paddle program, on this machine's device and ranks, with float64 NumPy."""
