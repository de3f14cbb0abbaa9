"""A trained model from any source, as a function from images to embeddings."""
