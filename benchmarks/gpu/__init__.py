"""``python -m benchmarks.gpu``: all that needs a GPU, in stages."""
