"""The metrics, one module each. Those under `model/` run the model, and the rest read activations.

A module declares its metric as `METRIC` and computes it in `measure`. See `interface.declaration`.
"""
