"""From a YAML file and overrides to a checked config."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar, cast

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollout.app.config import saved
from rollout.app.config.base import RunConfig
from rollout.app.config.bundled import bundled_configs
from rollout.app.config.foreign_keys import explain_foreign_key
from rollout.app.config.keys import naming_config_keys, schema_fields
from rollout.app.config.overrides import apply_override
from rollout.app.config.trees import (
    Tree,
    as_tree,
    explain,
    flatten,
    is_in_component,
    leaves,
    read_tree,
    remove_key,
)
from rollout.components import unknown_key
from rollout.errors import BadInput, InputError, UnknownKeys
from rollout.schema import alternatives
from rollout.train import checkpoint

ConfigT = TypeVar("ConfigT", bound=RunConfig)
Agree = Callable[[str, Any], Any]  # from a key and this process's value to that of all processes
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0"), False
)


def load_config(
    schema: type[ConfigT], name: str, overrides: Sequence[str], agree: Agree | None = None
) -> ConfigT:
    """The config ``name``, bundled or a file, with ``overrides``, if all of it is valid."""
    written = read_config(name, schema.recipe)
    with naming_the_key(name):
        for override in overrides:
            apply_override(written, override, schema)
    return check_config(schema, written, name, agree)


def read_config(name: str, recipe: str) -> DictConfig:
    with naming_the_key(name):
        return OmegaConf.create(read_tree(_find(name, recipe)))


def check_config(
    schema: type[ConfigT], written: DictConfig, name: str, agree: Agree | None = None
) -> ConfigT:
    tree, mistyped = as_tree(written), list[str]()
    # An unknown key is left out and the check runs again, so that all are named at once.
    while True:
        try:
            config = _checked_config(schema, tree, name, agree or (lambda _, value: value))
        except BadInput as error:
            if isinstance(error, UnknownKeys):
                mistyped.append(str(error))
                if all(remove_key(tree, key) for key in error.problems):
                    continue
            if not mistyped:
                raise
        if mistyped:
            raise InputError("\n".join(mistyped))
        return config


def _checked_config(schema: type[ConfigT], tree: Tree, name: str, agree: Agree) -> ConfigT:
    schema = schema.for_tree(tree)
    if problems := _unknown_keys(tree, schema):
        raise UnknownKeys(problems)
    _require_no_missing_marks(tree)
    with naming_the_key(name):
        structure = OmegaConf.structured(schema)
        defaults = schema.defaults_for(OmegaConf.merge(structure, tree))
        merged = cast(DictConfig, OmegaConf.merge(structure, defaults, tree))
        _fill_in_open_keys(merged, flatten(tree), schema, agree)
        config = cast(ConfigT, OmegaConf.to_object(merged))
        config.saved_form = saved.saved_form(merged)
    with naming_config_keys():
        config.check()
    return config


@contextmanager
def naming_the_key(config_name: str) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise InputError(f"config key {error.full_key or config_name}: {explain(error)}") from error


def _require_no_missing_marks(tree: Tree) -> None:
    """OmegaConf would put a default in the place of ``???``, or blame another key for it."""
    for key, value in leaves(tree):
        if value == MISSING:
            raise InputError(
                f"config key {key} is ???, which marks a missing value. Set it. If you mean that "
                "text, write \\??? with a backslash, in single quotes."
            )


def _find(name: str, recipe: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    bundled = bundled_configs(recipe)
    if name.removesuffix(".yaml") not in bundled:
        raise InputError(
            f"--config {name} is neither a file nor a bundled config of {recipe}. Those are "
            f"{', '.join(bundled)}."
        )
    return bundled[name.removesuffix(".yaml")]


def _unknown_keys(tree: Tree, schema: type, prefix: str = "") -> dict[str, str]:
    """A message for each key that the schema lacks. It raises for a section of the wrong shape."""
    known, problems = schema_fields(schema), {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        paths = flatten({key: value})
        if foreign := [x for path in paths if (x := explain_foreign_key(path, known))]:
            problems[key] = "\n".join(foreign)
        elif key not in known or "." in str(name):
            # The arguments that the config gives its components are worth suggesting too.
            written = flatten({top: x for top, x in tree.items() if top in known})
            arguments = [other for other in written if is_in_component(other, written)]
            problems[key] = unknown_key(key, [*known, *arguments])
        elif is_dataclass(known[key].type):
            if not isinstance(value, dict):
                example = next(other for other in known if other.startswith(f"{key}."))
                raise InputError(f"config key {key} holds other keys, such as {example}")
            problems |= _unknown_keys(value, schema, f"{key}.")
        elif isinstance(value, list) and dict[str, Any] in alternatives(known[key].type):
            raise InputError(f"config key {key} holds the keys of one component, not a list")
    return problems


def _fill_in_open_keys(
    config: DictConfig, written: Tree, schema: type[RunConfig], agree: Agree
) -> None:
    """Choose what the config leaves open, so that the saved config repeats the run."""
    resume = config.resume_from_checkpoint = _resume_value(config.resume_from_checkpoint, schema)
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
        _keep_earlier_values(config, written, earlier_values, schema, agree)
    if resume and "budgets" in config and config.budgets.made_for is None:
        for name in list(config.budgets):
            key = f"budgets.{name}"
            config.budgets[name] = agree(key, earlier_values.get(key))


def _keep_earlier_values(
    config: DictConfig, written: Tree, earlier: Tree, schema: type[RunConfig], agree: Agree
) -> None:
    """A resume that leaves these keys out gets the run's own values, and not today's defaults."""
    kept = dict(saved.EARLIER_DEFAULTS)
    if config.resume_from_checkpoint is True:  # or its best checkpoint would be deleted
        kept["keep_best"] = None
    for key, default in kept.items():
        if key in schema_fields(schema) and key not in written:
            value = earlier.get(key, default) if earlier else OmegaConf.select(config, key)
            OmegaConf.update(config, key, agree(key, value))


def _resume_value(value: Any, schema: type[RunConfig]) -> bool | str:
    """A boolean in any of OmegaConf's spellings, or the path of a checkpoint."""
    if isinstance(value, int):
        return bool(value)
    if str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if not (schema.can_start_from_checkpoint and isinstance(value, str) and value):
        or_path = ", or the path of a checkpoint" if schema.can_start_from_checkpoint else ""
        raise InputError(f"resume_from_checkpoint must be true or false{or_path}, not {value!r}")
    return str(checkpoint.find(Path(value).expanduser()).absolute())
