"""What users are promised. A line of ``fixtures/surface.txt`` may gain an optional argument, and
must never go. ``python -m tests.test_surface`` prints the present one."""

import dataclasses
import inspect
import json
import pickle
from importlib import import_module
from pathlib import Path

import pytest

import rollout
from tests import oracle, tiny

FIXTURES = Path(__file__).parent / "fixtures"
MODULES = ("rollout", "rollout.compat", "rollout.hub", "rollout.rewards", "rollout.tools")
RECIPES = ("generate", "ppo", "grpo", "eleuther_eval")


def signature(function):
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def describe(name, value):
    if inspect.isroutine(value):
        yield name + signature(value)
    elif inspect.isclass(value):
        is_data = dataclasses.is_dataclass(value)
        yield name + ("" if is_data else signature(value))
        yield from (f"{name}.{x.name}" for x in (dataclasses.fields(value) if is_data else ()))
        for key, member in vars(value).items():
            if key[0] != "_" or key in ("__call__", "__getitem__", "__len__"):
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
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    engine = rollout.Engine(tiny.llama())
    yield from describe("event", type(next(engine.stream([[1]], max_new_tokens=1))))
    yield from describe("stats", type(engine.generate([], max_new_tokens=1).stats))
    for recipe in RECIPES:
        yield from (f"{recipe}: {key}={x!r}" for key, x in config_keys(recipe).items())
    configs = Path(__file__).parents[1] / "configs"
    for path in sorted(configs.glob("*/*.yaml")):
        if path.stem.startswith(RECIPES):
            yield f"--config {path.parent.name}/{path.stem}"


def test_the_public_names_signatures_and_keys_are_the_pinned_ones():
    pytest.importorskip("torchtune")
    assert list(surface()) == (FIXTURES / "surface.txt").read_text().splitlines()


def test_stream_takes_the_options_of_generate():
    own = set(inspect.signature(rollout.Engine.generate).parameters)
    options = {field.name for field in dataclasses.fields(rollout.engine.options.Options)}
    assert own - options == set(inspect.signature(rollout.Engine.stream).parameters) - {"options"}
    assert options < own


def test_pickled_rollouts_open_whole():
    """The file holds ``generate(tiny.llama(), tiny.prompts(4, 2), max_new_tokens=[2, 3], n=2)``."""
    out = pickle.loads((FIXTURES / "rollouts-v1/rollouts.pickle").read_bytes())
    assert vars(out).keys() == {field.name for field in dataclasses.fields(out)}
    expected = json.loads((FIXTURES / "rollouts-v1/completions.json").read_text())
    assert (out.completions, out.stats.generated) == (expected, 10)
    oracle.assert_matches(tiny.llama(), tiny.prompts(4, 2), out[:])


if __name__ == "__main__":
    print(*surface(), sep="\n")
