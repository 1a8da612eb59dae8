import torch

import rollout
from tests import tiny


def completions(model, prompts, **options):
    return rollout.generate(model, prompts, max_new_tokens=12, **options).completions


def test_a_sample_does_not_depend_on_its_neighbours(llama, layout):
    a, b, c = tiny.prompts(4, 30, 9)
    alone = completions(llama, [a], seed=[77], n=2)
    among = completions(llama, [b, a, c], seed=[1, 77, 2], n=5, layout=layout, max_batch_size=4)
    assert among[5:7] == alone


def test_one_seed_is_short_for_a_seed_a_prompt(llama):
    prompts = tiny.prompts(4, 6)
    seeds = [5 * 2**32, 5 * 2**32 + 1]
    assert completions(llama, prompts, seed=5) == completions(llama, prompts, seed=seeds)


def test_samples_prompts_seeds_and_calls_all_differ(llama):
    prompts = tiny.prompts(4) * 3
    rows = [
        tuple(row)
        for seed in (0, 1, -1, 2**32, 2**70, None, None)
        for row in completions(llama, prompts, n=4, seed=seed)
    ]
    assert len(set(rows)) == len(rows)


def test_the_default_seed_follows_torchs_generator_and_a_given_one_leaves_it_alone(llama):
    state = torch.get_rng_state()
    completions(llama, [[1]], seed=4)
    assert torch.equal(torch.get_rng_state(), state)
    first = completions(llama, [[1]])
    torch.set_rng_state(state)
    assert completions(llama, [[1]]) == first


def test_a_seed_keeps_its_tokens_between_releases():
    out = rollout.generate(tiny.fixed_logits([0.0] * 600), [[0]], max_new_tokens=4, n=2, seed=0)
    assert out.completions == [[164, 409, 582, 184], [78, 309, 415, 510]]
