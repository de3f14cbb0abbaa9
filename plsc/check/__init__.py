"""`plsc check`: the real program on this machine's devices and ranks, against values known to be right."""
