"""A training run: ``setup`` builds its parts from a config, and ``loop`` runs them."""
