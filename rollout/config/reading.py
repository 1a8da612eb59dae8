"""From a YAML file and overrides to a checked config."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar, cast

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollout.config import components, keys, saved, trees
from rollout.config.components import COMPONENT, is_object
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
    tree = read_config(name, schema)
    for override in overrides:
        apply_override(tree, override, schema)
    return check_config(schema, tree, name, agree)


def read_config(name: str, schema: type[RunConfig]) -> Tree:
    if (path := Path(name).expanduser()).is_file():
        tree = trees.read_tree(path)
        # A run saves all its keys. Those that only followed from another must follow its override.
        implied = schema.implied_keys(tree) if "budgets" in tree else {}
        return {key: x for key, x in tree.items() if key not in implied or x != implied[key]}
    bundled = bundled_configs(schema.recipe)
    if name.removesuffix(".yaml") not in bundled:
        raise InputError(
            f"--config {name} is neither a file nor a bundled config of {schema.recipe}. Those are "
            f"{', '.join(bundled)}."
        )
    return trees.read_tree(bundled[name.removesuffix(".yaml")])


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
    config = keys.instantiate(schema, values)
    config.saved_form, config.dataset_nodes = saved_form, nodes
    with keys.naming_engine_keys():
        config.check()
    return config


def with_defaults(schema: type, tree: Tree, unchecked: Sequence[str] = ()) -> DictConfig:
    """The tree with each key of the schema, in that key's type. It refuses any other key."""
    if problems := _unknown_keys({k: x for k, x in tree.items() if k not in unchecked}, schema):
        raise UnknownKeys(problems)
    for key, value in trees.leaves(tree):
        if isinstance(value, str):
            _require_real_value(key, value)
    defaults = {k: x for k, x in keys.typed_defaults(schema).items() if k not in unchecked}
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
    declared, foreign_keys, problems = keys.keys_of(schema), keys.foreign_keys(), {}
    known = [*dict.fromkeys(key.partition(".")[0] for key in declared if "." in key), *declared]
    for name, value in tree.items():
        key = f"{prefix}{name}"
        foreign = [foreign_keys[x] for x in flatten({key: value}) if x in foreign_keys]
        messages = [text.strip() for ours, text in foreign if ours.partition(".")[0] in known]
        if messages and (key not in declared or isinstance(value, dict)):
            problems[key] = "\n".join(messages)
        elif key not in known or "." in str(name):
            # The arguments that the config gives its components are worth suggesting too.
            written = flatten({top: x for top, x in tree.items() if top in known})
            arguments = [x for x in written if f"{x.partition('.')[0]}.{COMPONENT}" in written]
            problems[key] = components.unknown_key(key, [*known, *arguments])
        elif key not in declared:  # a section
            if not isinstance(value, dict):
                example = next(other for other in declared if other.startswith(f"{key}."))
                raise InputError(f"config key {key} holds other keys, such as {example}")
            problems |= _unknown_keys(value, schema, f"{key}.")
        elif declared[key].is_component and not isinstance(value, dict | str | None):
            kind = type(value).__name__
            raise InputError(f"config key {key} holds the keys of one component, not a {kind}")
    return problems


def _fill_in_open_keys(
    config: DictConfig, written: Tree, schema: type[RunConfig], agree: Agree
) -> None:
    """Choose what the config leaves open, so that the saved config repeats the run."""
    config.resume_from_checkpoint = resume = _where_to_start(config, schema, agree)
    if not config.output_dir:
        if resume is True:
            raise InputError("resume_from_checkpoint needs the output_dir of the run to resume")
        dated = f"outputs/{schema.recipe}/{datetime.now():%Y-%m-%d_%H-%M-%S}"
        config.output_dir = agree("output_dir", dated)
    chosen = {"seed": secrets.randbits(31), "chat_template_date": f"{datetime.now():%Y-%m-%d}"}
    earlier_run = Path(config.output_dir).expanduser()
    if isinstance(resume, str):
        earlier_run = checkpoint.run_folder(Path(resume))
        chosen["seed"] = checkpoint.read_progress(Path(resume)).seed
    earlier = saved.saved_values(earlier_run) if resume else {}
    for key, value in earlier.items():
        if value is not None and (key in chosen or key.startswith("budgets.")):
            chosen[key] = value
    # A resume that leaves these keys out gets the run's own values, and not today's defaults.
    # Without keep_best, its best checkpoint would be deleted.
    old_defaults = saved.EARLIER_DEFAULTS | ({"keep_best": None} if resume is True else {})
    kept = {key: earlier.get(key, old_defaults[key]) for key in old_defaults if earlier}
    chosen, kept = agree("open_keys", [chosen, kept])
    for key in flatten(trees.as_tree(config)):
        if key in chosen and OmegaConf.select(config, key) is None:
            OmegaConf.update(config, key, chosen[key])
        elif key in kept and key not in written:
            OmegaConf.update(config, key, kept[key])


def _where_to_start(config: DictConfig, schema: type[RunConfig], agree: Agree) -> bool | str:
    """Whether to go on with the run in ``output_dir``, or else another run's checkpoint.

    ``auto`` and a path both go on with the run that the same command has begun there, if any.
    """
    value = config.resume_from_checkpoint
    if isinstance(value, int) or str(value).lower() in _BOOLEANS:
        return _BOOLEANS.get(str(value).lower(), True)
    if not (value == "auto" or (schema.trains and isinstance(value, str) and value)):
        values = "true, false or auto" + ", or the path of a checkpoint" * schema.trains
        raise InputError(f"resume_from_checkpoint must be {values}, not {value!r}")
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
