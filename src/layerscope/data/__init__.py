"""From what the user brings to the samples that a model is shown."""
