"""Attention, matrix products, norms and the log-softmax.

``reference`` has plain PyTorch for any device. ``cpu`` and ``cuda`` have faster twins of it. The
modules at this level choose among them, and ``tuning`` swaps a back end's modules into a shadow.
"""
