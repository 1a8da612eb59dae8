"""Plain PyTorch, for any device and dtype. Each faster kernel is tested against its twin here."""
