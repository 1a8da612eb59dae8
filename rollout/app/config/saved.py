"""The config as a run saves it, and the checks that compare it with another."""

import re
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from rollout.app.config.trees import Tree, as_tree, flatten, is_in_component, map_text, read_tree
from rollout.distributed.groups import Group, all_gather
from rollout.errors import InputError
from rollout.train import atomic

FILE_NAME = "config.yaml"
# Texts that are saved unresolved: the environment holds secrets, and a repeat of the run has
# another output_dir. A resolver whose name is itself looked up may be oc.env too.
_UNRESOLVED = re.compile(r"\$\{\s*(oc\.env|output_dir)|\$\{[\w. ]*\$\{.*\}[\w. ]*:")
_HIDDEN_OPENING = "\N{OBJECT REPLACEMENT CHARACTER}{"  # hides a "${" from OmegaConf
_ALWAYS_FREE = ("output_dir", "resume_from_checkpoint", "rank_timeout", "collective_timeout")


def saved_form(config: DictConfig) -> Tree:
    """The config with its interpolations resolved, so that it repeats the run, but no secret."""

    def hide(text: str) -> str:
        return text.replace("${", _HIDDEN_OPENING) if _UNRESOLVED.search(text) else text

    tree = as_tree(config)
    # A number is no secret, even if it comes from the environment.
    tree |= {key: config[key] for key in tree if isinstance(config[key], int | float)}
    resolved = OmegaConf.to_container(OmegaConf.create(map_text(tree, hide)), resolve=True)
    restored = map_text(resolved, lambda text: _escape(text).replace(_HIDDEN_OPENING, "${"))
    return restored | {"resume_from_checkpoint": False}


def save(tree: Tree, folder: Path) -> None:
    atomic.write_text(folder / FILE_NAME, OmegaConf.to_yaml(tree))


def as_literal(tree: Tree) -> DictConfig:
    """``tree`` as a config in which nothing is looked up, for a logger that would resolve it."""
    return OmegaConf.create(map_text(tree, _escape))


def require_as_saved(tree: Tree, folder: Path, *, free: Sequence[str]) -> None:
    """Refuse to resume with other values than the run began with, but for the ``free`` keys."""
    path = folder / FILE_NAME
    if not path.exists():
        raise InputError(f"cannot resume: {path} is missing, so nothing says how the run began")
    before, now = flatten(read_tree(path)), flatten(tree)
    # Any other new key comes from a later release, and its default changes nothing.
    added = [key for key in now if key not in before and is_in_component(key, now)]
    exempt = {*free, *_ALWAYS_FREE}
    for key in (*before, *added):
        is_exempt = key in exempt or key.partition(".")[0] in exempt
        if now.get(key) != before.get(key) and not is_exempt:
            raise InputError(
                f"cannot resume: {key} is {now.get(key)!r}, and was {before.get(key)!r}. To go on "
                f"as before, use --config {path}"
            )


def require_same_on_all_ranks(tree: Tree, resumes: bool, group: Group) -> None:
    """Each machine has its own command line, in which only paths may differ."""

    def without_paths(text: str) -> str:
        return "a path" if text.startswith(("/", "./", "../", "~")) else text

    tree = map_text(tree, without_paths) | {"resume_from_checkpoint": resumes, "output_dir": None}
    first, *others = all_gather(flatten(tree), group)
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise InputError(
                    f"{key} is {first.get(key)!r} on rank 0, and {other.get(key)!r} on rank {rank}"
                )


def _escape(text: str) -> str:
    """Write each ``${`` so that OmegaConf reads it as text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
