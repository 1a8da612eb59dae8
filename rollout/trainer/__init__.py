"""The training loop and its parts. It is built from objects, and knows no config.

``loop`` runs the steps. In each, ``collector`` samples and rewards episodes, ``learner`` computes
an algorithm's gradients on them, and ``updater`` applies those.
"""
