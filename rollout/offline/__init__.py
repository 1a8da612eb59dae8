"""What the ``generate`` and ``eleuther_eval`` recipes need: sampling with no training."""
