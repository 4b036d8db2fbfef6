"""The networks of both papers, in Flax NNX."""
