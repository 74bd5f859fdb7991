"""Array mathematics that metrics share. It imports nothing else of Layerscope but `errors`.

One body of code serves NumPy arrays on the CPU and torch tensors on a GPU, by keeping to the
operations that both libraries spell alike. Small results come back as NumPy arrays.
"""
