"""Environments: the user's code that answers the policy between its turns.

``calling`` runs one beside the decode loop. ``toolbox`` makes one of Python functions. For the
recipes, ``building`` makes one from a config and gives it its dataset row, and ``life_cycle`` gives
each sample an object of its own.
"""
