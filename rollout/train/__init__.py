"""The trainer's side: what is computed from rollouts, with gradients."""
