import random
from itertools import count

import pytest

from rollout.trainer.options import CollectOptions
from rollout.trainer.selection import Report, Selection, Ticket


def run(options, seed, speeds):
    """Twelve steps on groups whose lengths follow from ``seed``, and whose pace from ``speeds``."""
    places, carried, steps = count(), [], []

    def length(ticket):
        return random.Random(f"{seed} {ticket.place}").choice([1, 2, 3, 5, 8, 200])

    def is_useful(ticket):
        return (
            not options.dynamic_sampling or random.Random(f"{ticket.place} {seed}").random() < 0.7
        )

    for step in range(12):
        selection = Selection(
            options,
            step,
            carried,
            lambda step=step: Ticket(place=next(places), seed=0, first_step=step),
        )
        progress, promised = {}, {}
        while not selection.is_complete:
            for ticket, sure in selection.sure_lengths().items():
                promised[ticket] = max(promised.get(ticket, 0), sure)
                progress[ticket] = progress.get(ticket, ticket.age) + speeds.choice([0, 0, 1, 9])
            selection.advance(
                {
                    x.place: Report(length(x), is_useful(x))
                    if done >= length(x)
                    else Report(done + 1)
                    for x, done in progress.items()
                }
            )
        left = selection.left_over()
        assert all(new.age >= promised.get(old, 0) for old, new in left.items())
        assert all(
            step - x.first_step <= options.max_staleness * options.partial_rollouts
            for x in selection.chosen
        )
        assert all(map(is_useful, selection.chosen))
        assert not any(map(is_useful, selection.dropped))
        carried = list(left.values())
        steps.append(
            (
                sorted(x.place for x in selection.chosen),
                sorted(x.place for x in selection.dropped),
                carried,
            )
        )
    seen = [place for chosen, dropped, _ in steps for place in chosen + dropped]
    assert sorted(seen + [x.place for x in carried]) == list(range(next(places)))  # none is lost
    return steps


@pytest.mark.parametrize("tries", [None, 50])
@pytest.mark.parametrize(("in_flight", "staleness"), [(None, None), (3, 1), (4, 1), (6, 2), (6, 4)])
def test_the_choice_depends_on_lengths_alone_and_no_group_is_lost_or_too_old(
    tries, in_flight, staleness
):
    keys = {"partial_rollouts": True, "groups_in_flight": in_flight, "max_staleness": staleness}
    dynamic = {"dynamic_sampling": True, "dynamic_sampling_tries": tries} if tries else {}
    options = CollectOptions(batch_size=2, **(keys if in_flight else {}), **dynamic)
    for seed in range(8):
        assert run(options, seed, random.Random(1)) == run(options, seed, random.Random(2))
