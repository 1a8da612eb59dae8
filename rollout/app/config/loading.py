"""From a YAML file and overrides to a checked config."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollout.app.config import saved
from rollout.app.config.base import RunConfig
from rollout.app.config.keys import naming_config_keys, schema_fields
from rollout.app.config.overrides import apply_override
from rollout.app.config.trees import Tree, as_tree, flatten, is_in_component, read_tree
from rollout.components import unknown_key
from rollout.errors import InputError
from rollout.schema import alternatives

ConfigT = TypeVar("ConfigT", bound=RunConfig)
Agree = Callable[[str, Any], Any]  # from a key and this process's value to that of all processes


def load_config(
    schema: type[ConfigT], name: str, overrides: Sequence[str], agree: Agree | None = None
) -> ConfigT:
    """The config ``name``, bundled or a file, with ``overrides``, if all of it is valid."""
    try:
        written = OmegaConf.create(read_tree(_find(name, schema.recipe)))
        for override in overrides:
            apply_override(written, override, schema)
        schema = schema.for_tree(as_tree(written))
        _require_known_keys(as_tree(written), schema)
        merged = cast(DictConfig, OmegaConf.merge(OmegaConf.structured(schema), written))
        _choose_folder_and_seed(merged, schema.recipe, agree or (lambda _, value: value))
        config = cast(ConfigT, OmegaConf.to_object(merged))
        config.saved_form = saved.saved_form(merged)
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0]
        raise InputError(f"config key {error.full_key or name}: {problem}") from error
    with naming_config_keys():
        config.check()
    return config


def _find(name: str, recipe: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    paths = sorted(Path(str(files("rollout.configs"))).glob(f"*/{recipe}*.yaml"))
    bundled = {f"{path.parent.name}/{path.stem}": path for path in paths}
    if name.removesuffix(".yaml") not in bundled:
        raise InputError(
            f"--config {name} is neither a file nor a bundled config of {recipe}. Those are "
            f"{', '.join(bundled)}."
        )
    return bundled[name.removesuffix(".yaml")]


def _require_known_keys(tree: Tree, schema: type, prefix: str = "") -> None:
    known = schema_fields(schema)
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key not in known or "." in str(name):
            # The arguments that the config gives its components are worth suggesting too.
            written = flatten({top: x for top, x in tree.items() if top in known})
            arguments = [other for other in written if is_in_component(other, written)]
            raise InputError(unknown_key(key, [*known, *arguments]))
        if is_dataclass(known[key].type):
            if not isinstance(value, dict):
                example = next(other for other in known if other.startswith(f"{key}."))
                raise InputError(f"config key {key} holds other keys, such as {example}")
            _require_known_keys(value, schema, f"{key}.")
        elif isinstance(value, list) and dict[str, Any] in alternatives(known[key].type):
            raise InputError(f"config key {key} holds the keys of one component, not a list")


def _choose_folder_and_seed(config: DictConfig, recipe: str, agree: Agree) -> None:
    """Fill these in where they are left open, so that the saved config repeats the run."""
    if not config.output_dir:
        if config.resume_from_checkpoint:
            raise InputError("resume_from_checkpoint needs the output_dir of the run to resume")
        dated = f"outputs/{recipe}/{datetime.now():%Y-%m-%d_%H-%M-%S}"
        config.output_dir = agree("output_dir", dated)
    if config.seed is None:
        path = Path(config.output_dir).expanduser() / saved.FILE_NAME
        resumes = config.resume_from_checkpoint and path.is_file()
        config.seed = agree(
            "seed", read_tree(path).get("seed") if resumes else secrets.randbits(31)
        )
