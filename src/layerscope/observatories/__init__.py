"""Metrics that need their own pass through the model, one module each. A module defines

    observe(subject, **settings)

and yields `Row`s. Whatever is as large as tokens or attention maps is reduced within its batch.
"""
