"""What users are promised. A line of ``fixtures/surface.txt`` may gain an optional argument, and
must never go. ``python -m tests.test_surface`` prints the lines that differ."""

import dataclasses
import inspect
import json
import pickle
from importlib import import_module
from pathlib import Path

import pytest
import torch

import rollout
from tests import oracle, tiny

FIXTURES = Path(__file__).parent / "fixtures"
MODULES = ["rollout"]
MODULES += [f"rollout.{x}" for x in ("advantages", "compat", "hub", "losses", "rewards", "tools")]
RECIPES = ("generate", "ppo", "grpo", "eleuther_eval")


def signature(function):
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def describe(name, value):
    if inspect.isroutine(value):
        yield name + signature(value)
    elif inspect.isclass(value):
        is_data = dataclasses.is_dataclass(value)
        is_made_by_us = is_data or value is rollout.Session
        yield name + ("" if is_made_by_us else signature(value))
        yield from (f"{name}.{x.name}" for x in (dataclasses.fields(value) if is_data else ()))
        for key, member in vars(value).items():
            if key[0] != "_" or key in ("__call__", "__getitem__", "__len__", "__enter__"):
                if isinstance(member, property):
                    yield f"{name}.{key}"
                yield from describe(f"{name}.{key}", getattr(value, key))


def keys(schema, prefix=""):
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(field.type):
            yield from keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.default


def config_keys(recipe):
    return dict(keys(import_module(f"rollout.recipes.{recipe}").Config))


def surface():
    from rollout.config.presets import ALGORITHMS

    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    engine = rollout.Engine(tiny.llama())
    yield from describe("event", type(next(engine.stream([[1]], max_new_tokens=1))))
    yield from describe("stats", type(engine.generate([], max_new_tokens=1).stats))
    for recipe in RECIPES:
        yield from (f"{recipe}: {key}={x!r}" for key, x in config_keys(recipe).items())
    yield from (f"grpo: algorithm={name}: {keys}" for name, keys in ALGORITHMS.items())
    configs = Path(__file__).parents[1] / "configs"
    for path in sorted(configs.glob("*/*.yaml")):
        if path.stem.startswith(RECIPES):
            yield f"--config {path.parent.name}/{path.stem}"


def test_the_public_names_signatures_and_keys_are_the_pinned_ones():
    pytest.importorskip("torchtune")
    assert sorted(surface()) == sorted((FIXTURES / "surface.txt").read_text().splitlines())


def test_rollouts_of_version_1_that_torch_saved_open_whole():
    """The file holds the call below, with ``seed=0``."""
    out = torch.load(FIXTURES / "rollouts-v1/rollouts.pt")
    now = rollout.generate(tiny.llama(), tiny.prompts(4, 2), max_new_tokens=[2, 3], n=2, seed=0)
    assert out.completions == now.completions == [[1, 59], [78, 53], [70, 58, 64], [9, 59, 7]]
    assert torch.equal(out.policy_version, now.policy_version)
    oracle.assert_matches(tiny.llama(), tiny.prompts(4, 2) * 2, rollout.Rollouts.cat([out, now]))


def test_rollouts_of_version_2_open_whole():
    """The file holds two rows of three tokens, from a session that paused after its first step."""
    out = torch.load(FIXTURES / "rollouts-v2/rollouts.pt")
    assert vars(out).keys() == {field.name for field in dataclasses.fields(out)}
    assert out.policy_version.tolist() == [[0, 1, 1]] * 2
    oracle.assert_matches(tiny.llama(), tiny.prompts(4, 2), out)


def test_rollouts_of_version_3_open_whole():
    """The file holds two rows of three tokens, with ``top_logprobs=2``."""
    out, prompts = torch.load(FIXTURES / "rollouts-v3/rollouts.pt"), tiny.prompts(4, 2)
    assert vars(out).keys() == {field.name for field in dataclasses.fields(out)}
    oracle.assert_matches(tiny.llama(), prompts, out)
    best = oracle.distributions(tiny.llama(), prompts[1], out.completions[1]).topk(2)
    assert torch.equal(out.top_tokens[1], best.indices)


def test_rollouts_of_a_later_version_are_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rollout.result.VERSION", 99)
        saved = pickle.dumps(rollout.generate(tiny.llama(), [[1]], max_new_tokens=1))
    with pytest.raises(ValueError, match="format version 99"):
        pickle.loads(saved)


def test_pickled_rollouts_open_whole():
    """The file holds ``generate(tiny.llama(), tiny.prompts(4, 2), max_new_tokens=[2, 3], n=2)``."""
    out = pickle.loads((FIXTURES / "rollouts-v1/rollouts.pickle").read_bytes())
    assert vars(out).keys() == {field.name for field in dataclasses.fields(out)}
    expected = json.loads((FIXTURES / "rollouts-v1/completions.json").read_text())
    assert (out.completions, out.stats.generated) == (expected, 10)
    oracle.assert_matches(tiny.llama(), tiny.prompts(4, 2), out[:])


if __name__ == "__main__":
    pinned = (FIXTURES / "surface.txt").read_text().splitlines()
    present = list(surface())
    print(*(f"- {line}" for line in pinned if line not in present), sep="\n")
    print(*(f"+ {line}" for line in present if line not in pinned), sep="\n")
