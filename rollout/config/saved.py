"""The config as a run saves it, and the checks that compare it with another."""

import inspect
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from rollout.config.components import is_object
from rollout.config.keys import defaults_of, plain_key
from rollout.config.secrets import changed_variables, save_hashes, secrets_in, without_secrets
from rollout.config.trees import Tree, as_tree, flatten, looks_missing, map_text, read_tree
from rollout.distributed.ranks import Ranks, all_gather
from rollout.errors import InputError
from rollout.files import write_text

FILE_NAME = "config.yaml"
LIVE = "live:"  # before the name of an object, which no file can hold
# Texts that are saved unresolved: the environment holds secrets, and a repeat of the run has
# another output_dir. A resolver whose name is itself looked up may be oc.env too, as in
# ${${name}:KEY}.
_FROM_ENVIRONMENT = re.compile(r"\$\{\s*oc\.env|\$\{[\w. ]*\$\{.*\}[\w. ]*:")
_UNRESOLVED = re.compile(_FROM_ENVIRONMENT.pattern + r"|\$\{\s*output_dir")
_HIDDEN_OPENING = "\N{OBJECT REPLACEMENT CHARACTER}{"  # hides a "${" from OmegaConf
_DATE = "chat_template_date"  # a run fills it in, so its default says nothing
# How runs behaved before these keys had today's defaults, or existed. A resumed run keeps to that.
EARLIER_DEFAULTS: Tree = {
    "special_tokens_as_text": False,
    "fp32_master_weights": False,
    "sampling_replay": False,
    "routing_replay": False,
    "dataset.parse_json": False,
    "eval.on_training_prompts": True,
}
# An earlier release took these where they had no effect. The prompts' tokens are checked anyway.
_MAY_GO = ("dataset.split", "dataset.name", "dataset.system_prompt")
_ALWAYS_FREE = (
    "output_dir", "resume_from_checkpoint", "rank_timeout", "collective_timeout", "budgets",
)  # fmt: skip
# What may change when any recipe resumes. The prompts themselves are checked against its results.
FREE_KEYS = (
    "dataset.source", "device", "engine", "attention_backend", "pipeline_stages", "metric_logger",
    "environment_timeout", "episode_timeout",
)  # fmt: skip


def name_for(key: str, value: Any, *, is_argument: bool = False) -> Any:
    """What is saved for an object of ``fit``'s. It is the same in every run, so that one resumes.

    A component keeps its own name if that can be imported.
    """
    if not is_object(value):
        return value
    is_named = inspect.isroutine(value) or inspect.isclass(value)
    if is_named and not is_argument and value.__module__ != "__main__":
        with suppress(ImportError, AttributeError, ValueError):
            if resolve_name(name := f"{value.__module__}.{value.__qualname__}") is value:
                return name
    return f"{LIVE}{key}.{(value if is_named else type(value)).__name__}"


def saved_form(config: DictConfig) -> Tree:
    """The config with its interpolations resolved, so that it repeats the run, but no secret.

    ``name: ${model.name}`` becomes the name, and ``key: ${oc.env:KEY}`` stays as it is. To that
    end, the ``${`` of the second kind is hidden while OmegaConf resolves the rest.
    """

    def hide(text: str) -> str:
        return text.replace("${", _HIDDEN_OPENING) if _UNRESOLVED.search(text) else text

    tree = as_tree(config)
    # A number is no secret, even if it comes from the environment.
    tree |= {key: config[key] for key in tree if isinstance(config[key], int | float)}
    resolved = OmegaConf.to_container(OmegaConf.create(map_text(tree, hide)), resolve=True)
    restored = map_text(resolved, lambda text: escape(text).replace(_HIDDEN_OPENING, "${"))
    return restored | {"resume_from_checkpoint": False}


def save(tree: Tree, folder: Path) -> None:
    save_hashes(_values_from_environment(tree), folder)
    write_text(folder / FILE_NAME, OmegaConf.to_yaml(tree), is_private=bool(secrets_in(tree)))


def saved_values(folder: Path) -> Tree:
    """The folder's config by its dotted keys. It is empty if the folder has none."""
    path = folder / FILE_NAME
    return flatten(read_tree(path)) if path.is_file() else {}


def as_literal(tree: Tree) -> DictConfig:
    """``tree`` as a config in which nothing is looked up, for a logger that would resolve it."""
    return OmegaConf.create(map_text(tree, escape))


def changes(cfg: Any, folder: Path) -> dict[str, str]:
    """The keys whose values are not those of the run in ``folder``, each with how they differ."""
    path, tree = folder / FILE_NAME, cfg.saved_form
    if not path.exists():
        raise InputError(f"cannot resume: {path} is missing, so nothing says how the run began")
    before, now = saved_values(folder), flatten(tree)
    # A key that the saved config lacks comes from a later release. The run had its default then.
    defaults = defaults_of(type(cfg)) | EARLIER_DEFAULTS | {_DATE: now.get(_DATE)}
    before |= {key: defaults.get(key) for key in now if key not in before}
    exempt = [*_ALWAYS_FREE, *(x for x in _MAY_GO if now.get(x) == defaults.get(x))]
    secrets, found = secrets_in(now) | secrets_in(before), {}
    for key in before:
        if now.get(key) != before.get(key):
            found[key] = without_secrets(f"{now.get(key)!r}, and was {before.get(key)!r}", secrets)
    for key in changed_variables(_values_from_environment(tree), folder):
        variable = without_secrets(str(now[key]), secrets)
        problem = "that environment variable has another value than when the run began"
        found.setdefault(key, f"{variable}, and {problem}")
    return {key: text for key, text in found.items() if not is_among(key, exempt)}


def is_among(key: str, keys: Collection[str]) -> bool:
    """Whether it or its section is one of ``keys``. A part's counts as the run's like key too."""
    is_held_out_data = key.startswith("eval.") and ".source." in f"{key}."  # which has no hash
    forms = (key,) if is_held_out_data else (key, plain_key(key))
    return any(f"{form}.".startswith(f"{each}.") for form in forms for each in keys)


def require_as_saved(cfg: Any, folder: Path, also_free: Collection[str]) -> None:
    """Refuse to resume with other values than the run began with, but for the free keys."""
    for key, text in changes(cfg, folder).items():
        if not is_among(key, (*FREE_KEYS, *also_free)):
            advice = f"To go on as before, use --config {folder / FILE_NAME}"
            raise InputError(f"cannot resume: {key} is {text}. {advice}")


def require_same_on_all_ranks(tree: Tree, resumes: bool, ranks: Ranks) -> None:
    """Each machine has its own command line, in which only paths may differ."""

    def without_paths(text: str) -> str:
        return "a path" if text.startswith(("/", "./", "../", "~")) else text

    tree = map_text(tree, without_paths) | {"resume_from_checkpoint": resumes, "output_dir": None}
    first, *others = all_gather(flatten(tree), ranks)
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                values = f"{first.get(key)!r} on rank 0, and {other.get(key)!r} on rank {rank}"
                secrets = secrets_in(first) | secrets_in(other)
                raise InputError(f"{key} is {without_secrets(values, secrets)}")


def _values_from_environment(tree: Tree) -> Tree:
    """The resolved value of each key that reads an environment variable."""
    keys = [key for key, value in flatten(tree).items() if _FROM_ENVIRONMENT.search(str(value))]
    if not keys:
        return {}
    config = OmegaConf.create(tree | {"output_dir": ""})  # a run's folder may be moved
    resolved = flatten(cast(Tree, OmegaConf.to_container(config, resolve=True)))
    return {key: resolved.get(key) for key in keys}


def escape(text: str) -> str:
    """Write ``???`` and each ``${`` so that OmegaConf reads them as text."""
    if looks_missing(text):
        return "\\" + text
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
