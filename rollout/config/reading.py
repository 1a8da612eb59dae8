"""From a YAML file and overrides to a checked config."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar, cast

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollout.config import components, saved, trees
from rollout.config.components import COMPONENT, is_object
from rollout.config.keys import (
    foreign_keys,
    instantiate,
    keys_of,
    naming_engine_keys,
    typed_defaults,
)
from rollout.config.overrides import apply_override
from rollout.config.run_config import RunConfig
from rollout.config.torchtune_keys import are_components
from rollout.config.trees import Tree, flatten
from rollout.data.dataset import Rows
from rollout.errors import BadInput, InputError, UnknownKeys
from rollout.files import bundled_configs
from rollout.trainer import checkpoint

ConfigT = TypeVar("ConfigT", bound=RunConfig)
Agree = Callable[[str, Any], Any]  # from a key and this process's value to that of all processes
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0"), False
)


def load_config(
    schema: type[ConfigT], name: str, overrides: Sequence[str], agree: Agree | None = None
) -> ConfigT:
    """The config ``name``, bundled or a file, with ``overrides``, if all of it is valid."""
    tree = with_overrides(read_config(name, schema.recipe), overrides, schema, name)
    return check_config(schema, tree, name, agree)


def read_config(name: str, recipe: str) -> Tree:
    if (path := Path(name).expanduser()).is_file():
        return trees.read_tree(path)
    bundled = bundled_configs(recipe)
    if name.removesuffix(".yaml") not in bundled:
        raise InputError(
            f"--config {name} is neither a file nor a bundled config of {recipe}. Those are "
            f"{', '.join(bundled)}."
        )
    return trees.read_tree(bundled[name.removesuffix(".yaml")])


def with_overrides(tree: Tree, overrides: Sequence[str], schema: type, name: str) -> Tree:
    with naming_the_key(name):
        config = OmegaConf.create(tree)
        for override in overrides:
            apply_override(config, override, schema)
    return trees.as_tree(config)


def check_config(
    schema: type[ConfigT], tree: Tree, name: str, agree: Agree | None = None
) -> ConfigT:
    """``tree`` may hold objects where a file names components."""
    mistyped = list[str]()
    # An unknown key is left out and the check runs again, so that all are named at once.
    while True:
        try:
            config = _checked_config(schema, tree, name, agree or (lambda _, value: value))
        except BadInput as error:
            if isinstance(error, UnknownKeys):
                mistyped.append(str(error))
                if all(trees.remove_key(tree, key) for key in error.problems):
                    continue
            if not mistyped:
                raise
        if mistyped:
            raise InputError("\n".join(mistyped))
        return config


def _checked_config(schema: type[ConfigT], tree: Tree, name: str, agree: Agree) -> ConfigT:
    has_own_dataset = not (schema.trains and are_components(tree.get("dataset")))
    with naming_the_key(name):
        merged = with_defaults(schema, tree, () if has_own_dataset else ["dataset"])
        objects = dict[str, Any]()
        merged.merge_with(schema.defaults_for(merged), _written(tree, objects))
        _fill_in_open_keys(merged, flatten(tree), schema, agree)
        values, saved_form = _with_objects(resolved(merged), objects), saved.saved_form(merged)
    nodes = {} if has_own_dataset else components.by_key("dataset", values.pop("dataset"))
    config = instantiate(schema, values)
    config.saved_form, config.dataset_nodes = saved_form, nodes
    with naming_engine_keys():
        config.check()
    return config


def with_defaults(schema: type, tree: Tree, unchecked: Sequence[str] = ()) -> DictConfig:
    """The tree with each key of the schema, in that key's type. It refuses any other key."""
    if problems := _unknown_keys({k: x for k, x in tree.items() if k not in unchecked}, schema):
        raise UnknownKeys(problems)
    for key, value in trees.leaves(tree):
        if isinstance(value, str):
            _require_real_value(key, value)
    defaults = {k: x for k, x in typed_defaults(schema).items() if k not in unchecked}
    return cast(DictConfig, OmegaConf.merge(defaults, _written(tree, {})))


def resolved(config: DictConfig) -> Tree:
    return cast(Tree, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _written(value: Any, objects: dict[str, Any], key: str = "") -> Any:
    """The tree as config.yaml has it. Each object moves to ``objects``, and leaves its name."""
    if isinstance(value, dict):
        return {name: _written(x, objects, f"{key}.{name}") for name, x in value.items()}
    if isinstance(value, list):
        return [_written(x, objects, f"{key}.{index}") for index, x in enumerate(value)]
    if not is_object(value):
        return value
    if key.endswith(f".{COMPONENT}"):
        name = saved.name_for(key[1:].removesuffix(f".{COMPONENT}"), value)
    elif isinstance(value, Rows):
        name = value.name
    else:
        name = {COMPONENT: saved.name_for(key[1:], value, is_argument=True)}
    if saved.LIVE in str(name):  # any other name imports the object
        objects[str(name)] = value
    return name


def _with_objects(value: Any, objects: dict[str, Any]) -> Any:
    """``value``, with each object in the place of its name, also where another key refers to it."""
    if isinstance(value, dict) and str(value) not in objects:
        return {name: _with_objects(x, objects) for name, x in value.items()}
    if isinstance(value, list):
        return [_with_objects(x, objects) for x in value]
    return objects.get(str(value), value)


@contextmanager
def naming_the_key(config_name: str) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise InputError(
            f"config key {error.full_key or config_name}: {trees.explain(error)}"
        ) from error


def _require_real_value(key: str, text: str) -> None:
    """OmegaConf would put a default in the place of ``???``, or blame another key for it."""
    if text == MISSING:
        raise InputError(
            f"config key {key} is ???, which marks a missing value. Set it. If you mean that text, "
            "write \\??? with a backslash, in single quotes."
        )
    if text.startswith(saved.LIVE) and key.endswith((COMPONENT, ".source")):
        key = key.removesuffix(f".{COMPONENT}")
        raise InputError(
            f"{key} was a Python object that rollout.fit was given, and a config cannot hold one. "
            f"Set {key} again."
        )


def _unknown_keys(tree: Tree, schema: type, prefix: str = "") -> dict[str, str]:
    """A message for each key that the schema lacks. It raises for a section of the wrong shape."""
    keys, problems = keys_of(schema), {}
    known = [*dict.fromkeys(key.partition(".")[0] for key in keys if "." in key), *keys]
    for name, value in tree.items():
        key = f"{prefix}{name}"
        foreign = [foreign_keys()[x] for x in flatten({key: value}) if x in foreign_keys()]
        messages = [text.strip() for ours, text in foreign if ours.partition(".")[0] in known]
        if messages and (key not in keys or isinstance(value, dict)):
            problems[key] = "\n".join(messages)
        elif key not in known or "." in str(name):
            # The arguments that the config gives its components are worth suggesting too.
            written = flatten({top: x for top, x in tree.items() if top in known})
            arguments = [other for other in written if trees.is_in_component(other, written)]
            problems[key] = components.unknown_key(key, [*known, *arguments])
        elif key not in keys:  # a section
            if not isinstance(value, dict):
                example = next(other for other in keys if other.startswith(f"{key}."))
                raise InputError(f"config key {key} holds other keys, such as {example}")
            problems |= _unknown_keys(value, schema, f"{key}.")
        elif keys[key].is_component and not isinstance(value, dict | str | None):
            kind = type(value).__name__
            raise InputError(f"config key {key} holds the keys of one component, not a {kind}")
    return problems


def _fill_in_open_keys(
    config: DictConfig, written: Tree, schema: type[RunConfig], agree: Agree
) -> None:
    """Choose what the config leaves open, so that the saved config repeats the run."""
    resume = _resume_value(config.resume_from_checkpoint, schema)
    if isinstance(resume, str):
        resume = _where_to_start(resume, config, agree)
    config.resume_from_checkpoint = resume
    if not config.output_dir:
        if resume is True:
            raise InputError("resume_from_checkpoint needs the output_dir of the run to resume")
        dated = f"outputs/{schema.recipe}/{datetime.now():%Y-%m-%d_%H-%M-%S}"
        config.output_dir = agree("output_dir", dated)
    new_values = {"seed": secrets.randbits(31), "chat_template_date": f"{datetime.now():%Y-%m-%d}"}
    earlier_run = Path(config.output_dir).expanduser()
    if isinstance(resume, str):
        earlier_run = checkpoint.run_folder(Path(resume))
        new_values["seed"] = checkpoint.read_progress(Path(resume)).seed
    earlier_values = saved.saved_values(earlier_run) if resume else {}
    for key, new_value in new_values.items():
        if key in config and config[key] is None:
            earlier_value = earlier_values.get(key)
            config[key] = agree(key, new_value if earlier_value is None else earlier_value)
    if resume:
        _keep_earlier_values(config, written, earlier_values, agree)
    if resume and config.budgets.made_for is None:
        for name in list(config.budgets):
            key = f"budgets.{name}"
            config.budgets[name] = agree(key, earlier_values.get(key))


def _keep_earlier_values(config: DictConfig, written: Tree, earlier: Tree, agree: Agree) -> None:
    """A resume that leaves these keys out gets the run's own values, and not today's defaults."""
    kept = dict(saved.EARLIER_DEFAULTS)
    if config.resume_from_checkpoint is True:  # or its best checkpoint would be deleted
        kept["keep_best"] = None
    for key, default in kept.items():
        if key in flatten(trees.as_tree(config)) and key not in written:
            value = earlier.get(key, default) if earlier else OmegaConf.select(config, key)
            OmegaConf.update(config, key, agree(key, value))


def _resume_value(value: Any, schema: type[RunConfig]) -> bool | str:
    """A boolean in any of OmegaConf's spellings, or else ``auto`` or a path."""
    if isinstance(value, int):
        return bool(value)
    if str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if not (value == "auto" or (schema.trains and isinstance(value, str) and value)):
        values = "true, false or auto" + ", or the path of a checkpoint" * schema.trains
        raise InputError(f"resume_from_checkpoint must be {values}, not {value!r}")
    return value


def _where_to_start(value: str, config: DictConfig, agree: Agree) -> bool | str:
    """Either goes on with the run that the same command has begun in ``output_dir``, if any."""
    if value == "auto" and not config.output_dir:
        raise InputError("resume_from_checkpoint=auto needs an output_dir, the same at each start")
    path, has_steps = Path(value).expanduser().absolute(), config.get("max_steps") != 0
    earlier = saved.saved_values(Path(config.output_dir).expanduser()) if config.output_dir else {}
    origin = earlier.get("resume_from_checkpoint")
    has_same_origin = isinstance(origin, str) and Path(origin).is_relative_to(path)
    has_begun = bool(earlier and has_steps and (value == "auto" or has_same_origin))
    if agree("resume_from_checkpoint", has_begun):
        return True
    return value != "auto" and str(checkpoint.find(path))
