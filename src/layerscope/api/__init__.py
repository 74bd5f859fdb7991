"""What users call from Python. `layerscope` itself offers the public names."""
