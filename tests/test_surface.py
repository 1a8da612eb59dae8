"""What the docs promise. A line of ``fixtures/surface.txt`` may gain an optional argument, and
must never go. ``python -m tests.test_surface`` prints the lines that differ."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import rollout
from tests import tiny
from tests.config_keys import RECIPES, config_keys
from tests.pages import TEXT

FIXTURES = Path(__file__).parent / "fixtures"
MANUAL = "".join(text for name, text in TEXT.items() if name != "architecture.md")
MODULES = ["rollout"]
MODULES += [f"rollout.{x}" for x in ("advantages", "compat", "hub", "losses", "rewards", "tools")]


def signature(function):
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    bare = [x for x in bare if not x.name.startswith("_")]
    return str(inspect.Signature(bare))


def is_documented(name, text):
    return name in ("__getitem__", "__len__", "__enter__") or re.search(rf"[`.]{name}[`(]", text)


def describe(name, value, is_made_by_us=False):
    """A function, or a class with those of its members that the manual names."""
    if inspect.isroutine(value):
        yield name + signature(value)
    elif inspect.isclass(value):
        is_data = dataclasses.is_dataclass(value)
        is_made_by_us |= is_data or value is rollout.Session
        yield name + ("" if is_made_by_us else signature(value))
        members = [x.name for x in dataclasses.fields(value)] if is_data else []
        members += [key for key, member in vars(value).items() if isinstance(member, property)]
        text = TEXT["sessions.md"] if value is rollout.Session else MANUAL
        yield from (f"{name}.{key}" for key in members if is_documented(key, text))
        for key in (key for key in vars(value) if is_documented(key, text)):
            yield from describe(f"{name}.{key}", getattr(value, key))


def surface():
    from rollout.recipes.grpo import ALGORITHMS

    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    engine = rollout.Engine(tiny.llama())
    yield from describe("event", type(next(engine.stream([[1]], max_new_tokens=1))))
    yield from describe("server", type(engine.serve(max_new_tokens=1)), is_made_by_us=True)
    yield from describe("stats", type(engine.generate([], max_new_tokens=1).stats))
    for recipe in RECIPES:
        yield from (f"{recipe}: {key}={x.default!r}" for key, x in config_keys(recipe).items())
    yield from (f"grpo: algorithm={name}: {keys}" for name, keys in ALGORITHMS.items())
    configs = Path(__file__).parents[1] / "configs"
    for path in sorted(configs.glob("*/*.yaml")):
        if path.stem.startswith(RECIPES):
            yield f"--config {path.parent.name}/{path.stem}"


def test_the_public_names_signatures_and_keys_are_the_pinned_ones():
    assert sorted(surface()) == sorted((FIXTURES / "surface.txt").read_text().splitlines())


if __name__ == "__main__":
    pinned = (FIXTURES / "surface.txt").read_text().splitlines()
    present = list(surface())
    print(*(f"- {line}" for line in pinned if line not in present), sep="\n")
    print(*(f"+ {line}" for line in present if line not in pinned), sep="\n")
