"""From encoded bytes to the pixels that a network gets."""
