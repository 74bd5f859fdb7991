"""Files on disk: activations, tables and checkpoints, and whether each is current."""
