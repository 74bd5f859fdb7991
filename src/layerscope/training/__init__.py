"""Training an image classifier with the paper's recipe."""
