"""From a YAML file and ``key=value`` overrides to a checked config, and back to a file."""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, cast

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollout.app.data.tables import read_text
from rollout.components import COMPONENT, unknown_key
from rollout.distributed import groups as ranks
from rollout.distributed.watchdog import RANK_TIMEOUT
from rollout.train import atomic

SAVED_NAME = "config.yaml"
# Saved as written: the environment holds secrets, and a repeat has another output_dir. A resolver
# whose name is itself looked up may be oc.env too.
_LATE_BOUND = re.compile(r"\$\{\s*(oc\.env|output_dir)|\$\{[\w. ]*\$\{.*\}[\w. ]*:")
_HELD = "\N{OBJECT REPLACEMENT CHARACTER}{"  # hides a "${" from OmegaConf
# Untyped keys whose overrides stay as typed, so that 007 is no number and No is no boolean.
_TEXT_KEYS = ("max_filename", "negative_prompts")
_IS_YAML = re.compile(r"""\[.*\]|".*"|'.*'""", re.DOTALL)  # unless they are a list, or quoted

_TIMEOUTS = ("rank_timeout", "collective_timeout")

Tree = dict[str, Any]
Settle = Callable[[str, Any], Any]  # from a key and this process's value to that of all processes


@dataclass(kw_only=True)
class RunConfig:
    """The keys of every recipe. A recipe's schema adds its own, and checks them in ``check``."""

    recipe: ClassVar[str]

    output_dir: str | None = None
    resume_from_checkpoint: bool = False
    seed: int | None = None
    rank_timeout: float = RANK_TIMEOUT
    collective_timeout: float = 1800

    def __post_init__(self) -> None:
        self.saved_form: Tree = {}

    @classmethod
    def for_tree(cls, tree: Tree) -> type[Self]:
        """The schema that ``tree`` is checked against."""
        return cls

    def check(self) -> None:
        """Raise for any value that is wrong whatever the model."""
        for key in _TIMEOUTS:
            if not 1 <= getattr(self, key) <= 1e6:
                raise ValueError(f"{key} must be from 1 to 1e6 seconds, not {getattr(self, key)}")

    def context(self) -> AbstractContextManager[None]:
        """What the recipe runs in."""
        return nullcontext()

    @property
    def folder(self) -> Path:
        return Path(str(self.output_dir)).expanduser()

    def save(self) -> None:
        atomic.write_text(self.folder / SAVED_NAME, OmegaConf.to_yaml(self.saved_form))

    def require_same_on_all_ranks(self) -> None:
        """Each machine has its own command line. Only its paths may differ."""
        tree = self.saved_form | {"resume_from_checkpoint": self.resume_from_checkpoint}
        tree = _map_text(tree, lambda x: "a path" if x.startswith(("/", "./", "../", "~")) else x)
        first, *others = ranks.everyones(dict(_leaves(tree | {"output_dir": None})))
        for rank, other in enumerate(others, 1):
            for key in (key for key in first | other if first.get(key) != other.get(key)):
                raise ValueError(
                    f"{key} is {first.get(key)!r} on rank 0, and {other.get(key)!r} on rank {rank}"
                )

    def require_as_saved(self, *, free: Sequence[str]) -> None:
        """Refuse to resume a run with other values than it began with, but for ``free`` keys."""
        if not (path := self.folder / SAVED_NAME).exists():
            raise ValueError(f"cannot resume: {path} is missing, so nothing says how the run began")
        before, now = dict(_leaves(_read(path))), dict(_leaves(self.saved_form))
        # Any other new key comes from a later release, and its default changes nothing.
        added = [key for key in now if key not in before and _is_in_component(key, now)]
        exempt = {*free, *_TIMEOUTS, "output_dir", "resume_from_checkpoint"}
        for key in (*before, *added):
            old = before.get(key)
            if now.get(key) != old and not {key, key.partition(".")[0]} & exempt:
                raise ValueError(
                    f"cannot resume: {key} is {now.get(key)!r}, and was {old!r}. To go on as "
                    f"before, use --config {path}"
                )


Config = TypeVar("Config", bound=RunConfig)


def load_config(
    schema: type[Config], name: str, overrides: Sequence[str], settle: Settle = lambda _, x: x
) -> Config:
    """The config ``name``, bundled or a file, with ``overrides``, if all of it is valid."""
    try:
        written = OmegaConf.create(_read(_find(name, schema.recipe)))
        for override in overrides:
            _override(written, override, schema)
        schema = schema.for_tree(_tree(written))
        _require_known_keys(_tree(written), schema)
        merged = cast(DictConfig, OmegaConf.merge(OmegaConf.structured(schema), written))
        _fill_in(merged, schema.recipe, settle)
        config = cast(Config, OmegaConf.to_object(merged))
        config.saved_form = _saved_form(merged)
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0]
        raise ValueError(f"config key {error.full_key or name}: {problem}") from error
    config.check()
    return config


def as_literal(tree: Tree) -> DictConfig:
    """``tree`` as a config in which nothing is looked up, for a logger that would resolve it."""
    return OmegaConf.create(_map_text(tree, _escape))


def _find(name: str, recipe: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    paths = sorted(Path(str(files("rollout.configs"))).glob(f"*/{recipe}*.yaml"))
    bundled = {f"{path.parent.name}/{path.stem}": path for path in paths}
    if (short := name.removesuffix(".yaml")) not in bundled:
        raise ValueError(
            f"--config {name} is neither a file nor a bundled config of {recipe}. Those are "
            f"{', '.join(bundled)}."
        )
    return bundled[short]


def _read(path: Path) -> Tree:
    try:
        if not isinstance(yaml.safe_load(text := read_text(path)), dict | None):
            raise ValueError(f"{path} must hold keys and their values")
        return _tree(cast(DictConfig, OmegaConf.create(text)))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ValueError(f"{path} is not a valid config: {error}") from error


def _override(config: DictConfig, override: str, schema: type) -> None:
    """One override in torchtune's dialect."""
    key, equals, text = override.partition("=")
    if key.startswith("~"):
        parent, _, name = key[1:].rpartition(".")
        node = OmegaConf.select(config, parent)
        if isinstance(node, ListConfig) and name.isdecimal() and int(name) < len(node):
            del node[int(name)]
            return
        if not isinstance(node, DictConfig) or name not in list(node):
            raise ValueError(f"{key}: the config has no such key to remove")
        del node[name]
        return
    if not (key and equals):
        raise ValueError(f"an override must be key=value, with no space around =, not {override!r}")
    kind = dict(_schema_keys(schema)).get(key)
    node = OmegaConf.select(config, key, throw_on_resolution_failure=False)
    is_component = kind in (dict[str, Any], dict[str, Any] | None) or (
        isinstance(node, DictConfig) and COMPONENT in node
    )
    if key == "engine.draft":  # it also takes one plain word
        is_component = "." in text and "/" not in text
    value: Any = text
    if text in ("None", "null"):
        value = None
    elif is_component and not text.startswith(("{", "[")):
        key += f".{COMPONENT}"
    elif kind not in (str, str | None) and (
        _IS_YAML.fullmatch(text) or not key.endswith(_TEXT_KEYS)
    ):
        try:
            value = _tree(OmegaConf.from_dotlist([f"value={text}"]))["value"]
        except yaml.YAMLError as error:
            raise ValueError(f"config key {key}: cannot read {text!r} as YAML") from error
    OmegaConf.update(config, key, value, force_add=True)


def _schema_keys(schema: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in fields(schema):
        yield prefix + field.name, field.type
        if isinstance(field.type, type) and is_dataclass(field.type):
            yield from _schema_keys(field.type, f"{prefix}{field.name}.")


def _require_known_keys(tree: Tree, schema: type, prefix: str = "") -> None:
    known = dict(_schema_keys(schema))
    for name, value in tree.items():
        if (key := f"{prefix}{name}") not in known or "." in str(name):
            written = dict(_leaves({top: x for top, x in tree.items() if top in known}))
            raise unknown_key(key, [*known, *(x for x in written if _is_in_component(x, written))])
        if is_dataclass(known[key]):
            if not isinstance(value, dict):
                example = next(other for other in known if other.startswith(f"{key}."))
                raise ValueError(f"config key {key} holds other keys, such as {example}")
            _require_known_keys(value, schema, f"{key}.")


def _fill_in(config: DictConfig, recipe: str, settle: Settle) -> None:
    """Settle what is left to the moment, so that the saved config repeats the run."""
    if not config.output_dir:
        if config.resume_from_checkpoint:
            raise ValueError("resume_from_checkpoint needs the output_dir of the run to resume")
        dated = f"outputs/{recipe}/{datetime.now():%Y-%m-%d_%H-%M-%S}"
        config.output_dir = settle("output_dir", dated)
    if config.seed is None:
        saved = Path(config.output_dir).expanduser() / SAVED_NAME
        resumes = config.resume_from_checkpoint and saved.is_file()
        config.seed = settle("seed", _read(saved).get("seed") if resumes else secrets.randbits(31))


def _saved_form(config: DictConfig) -> Tree:
    tree = _tree(config)
    tree |= {key: config[key] for key in tree if isinstance(config[key], int | float)}  # no secret
    held = _map_text(tree, lambda x: x.replace("${", _HELD) if _LATE_BOUND.search(x) else x)
    resolved = OmegaConf.to_container(OmegaConf.create(held), resolve=True)
    saved = _map_text(resolved, lambda x: _escape(x).replace(_HELD, "${"))
    return saved | {"resume_from_checkpoint": False}


def _escape(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _is_in_component(key: str, leaves: Tree) -> bool:
    return f"{key.partition('.')[0]}.{COMPONENT}" in leaves


def _leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _tree(config: DictConfig) -> Tree:
    return cast(Tree, OmegaConf.to_container(config))
