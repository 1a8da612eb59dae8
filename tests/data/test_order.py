from rollout.data.examples import example_at


def batch_at(examples, step, size, seed):
    return [example_at(examples, seed, step * size + index) for index in range(size)]


def stream(seed, steps=14):
    return [x for step in range(steps) for x in batch_at(range(7), step, 3, seed)]


def test_each_epoch_holds_every_prompt_once_in_an_order_of_its_own():
    epochs = [tuple(stream(0)[start : start + 7]) for start in range(0, 42, 7)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert len(set(epochs)) == 6
    assert stream(0) == stream(0) != stream(1)


def test_without_a_seed_the_order_is_the_datasets():
    assert stream(None) == list(range(7)) * 6
    assert batch_at("ab", 1, 5, None) == list("babab")
