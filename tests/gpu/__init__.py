"""What can be shown of the GPU's path without a GPU. ``tests/cuda.py`` has the rest."""
