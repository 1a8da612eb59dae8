import inspect

import pytest
import torch

from rollout import compat
from tests import oracle, tiny

generation = pytest.importorskip("torchtune.generation")


def test_the_signature_is_torchtunes():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (compat.generate, generation.generate)
    )
    assert ours == theirs


def test_greedy_results_are_torchtunes():
    model, prompt = tiny.llama("torchtune"), torch.tensor([[100, 100, 5, 6], [1, 2, 3, 4]])
    options = {"max_generated_tokens": 6, "pad_id": 100, "top_k": 1}
    tokens, logits = compat.generate(model, prompt, **options)
    expected_tokens, expected_logits = generation.generate(model, prompt, **options)
    assert torch.equal(tokens, expected_tokens)
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)


def test_only_a_leading_run_of_the_pad_id_is_padding(model):
    prompt = torch.tensor([[9, 9, 5, 9], [9, 1, 9, 4]])
    stop = oracle.greedy(model, [5, 9], 1)
    tokens, logits = compat.generate(
        model, prompt, max_generated_tokens=3, pad_id=9, temperature=0, stop_tokens=stop
    )
    assert tokens[0].tolist() == [9, 9, 5, 9, *stop, 9, 9]
    torch.testing.assert_close(logits[1, 0], oracle.logits(model, [1, 9, 4])[-1], atol=1e-4, rtol=0)


def test_rng_decides_the_samples_and_moves_on(llama):
    def run(rng):
        return compat.generate(llama, torch.tensor([1, 2]), max_generated_tokens=9, rng=rng)[0]

    rng = torch.Generator().manual_seed(1)
    first, second = run(rng), run(rng)
    assert not torch.equal(first, second)
    assert torch.equal(run(torch.Generator().manual_seed(1)), first)


def test_only_torchtunes_own_step_function_is_accepted(llama):
    def run(step):
        return compat.generate(
            llama, torch.tensor([1]), max_generated_tokens=2, custom_generate_next_token=step
        )

    assert run(torch.compile(generation.generate_next_token))[0].shape == (1, 3)
    with pytest.raises(ValueError, match="custom_generate_next_token"):
        run(lambda *args: None)
