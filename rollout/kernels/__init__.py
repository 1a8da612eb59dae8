"""Tuned linear layers and attention: tensors in, tensors out."""
