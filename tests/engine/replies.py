"""Scripted environments."""

import random

from tests import tiny

OFTEN = list(range(70, tiny.VOCAB))


PATIENCE = 60


def reply_of(turn, seed=0):
    """A pure function of the turn."""
    rng = random.Random(repr((turn.index, turn.number, turn.tokens, seed)))
    length = rng.choice([None, 0, 1, 1, 2, 3, 5, 9])
    return None if length is None else [rng.randrange(tiny.VOCAB) for _ in range(length)]
