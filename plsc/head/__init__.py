"""The class-sharded, sampled margin softmax."""
