"""Classification with millions of classes on Paddle's static graph."""
