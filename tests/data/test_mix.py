import math
import random
from collections import Counter
from fractions import Fraction

import pytest

from rollout.data.examples import Example
from rollout.data.mix import Order
from rollout.data.task import Task


def parts(*weights, size=5):
    rows = [[Example(f"{k}:{i}", part=str(k)) for i in range(size)] for k in range(len(weights))]
    return [Task(x, None, None, str(k), weights[k]) for k, x in enumerate(rows)]


@pytest.mark.parametrize("seed", range(20))
def test_each_part_always_has_its_share_rounded_up_or_down(seed):
    rng = random.Random(seed)
    weights = [rng.choice([0.1, 1 / 3, 1, 2, 3, 7, 50]) for _ in range(rng.randint(2, 7))]
    order, counts, exact = (
        Order(parts(*weights), seed),
        Counter(),
        [Fraction(str(x)) for x in weights],
    )
    for place in range(300):
        counts[int(order.example_at(place).part)] += 1
        for part, weight in enumerate(exact):
            share = weight / sum(exact) * (place + 1)
            assert math.floor(share) <= counts[part] <= math.ceil(share)


def test_each_part_runs_through_epochs_of_its_own_from_any_place():
    drawn = [Order(parts(3, 1), 0).example_at(place).prompt for place in range(40)]
    for part, epochs in (("0", 6), ("1", 2)):
        own = [x for x in drawn if x.startswith(part)]
        orders = [tuple(own[i : i + 5]) for i in range(0, len(own), 5)]
        assert [len(set(x)) for x in orders] == [5] * epochs
        assert len(set(orders)) > 1


def stream(seed, size=7):
    order = Order([Task(list(range(size)), None, None)], seed)
    return [order.example_at(place) for place in range(42)]


def test_each_epoch_holds_every_prompt_once_in_an_order_of_its_own():
    epochs = [tuple(stream(0)[start : start + 7]) for start in range(0, 42, 7)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert len(set(epochs)) == 6
    assert stream(0) == stream(0) != stream(1)


def test_without_a_seed_the_order_is_the_datasets():
    assert stream(None) == list(range(7)) * 6
    assert stream(None, size=2)[5:10] == [1, 0, 1, 0, 1]
