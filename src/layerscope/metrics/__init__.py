"""Metrics of stored activations, one module each. A module defines one or more of

    measure(view, **settings)            rows for one pooling of one checkpoint
    measure_tokens(moments, **settings)  rows from one checkpoint's token moments
    measure_series(views, **settings)    rows for one pooling of all checkpoints

Each yields `Row`s. A metric takes arrays and knows no paths.
"""
