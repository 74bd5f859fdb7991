"""Loading models, finding their layers, and reducing what flows through them."""
