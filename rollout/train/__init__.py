"""The trainer's side: scoring, the training step and checkpoints. It knows no config."""
