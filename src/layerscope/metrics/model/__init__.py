"""Metrics that run the model. They reduce tokens and attention maps one batch at a time."""
