"""Environments: the user's code that answers the policy between its turns.

``calling`` runs one beside the decode loop. For the recipes, ``building`` makes one from a config
and gives it its dataset row, and ``transcript`` keeps its replies as messages for the rewards.
"""
