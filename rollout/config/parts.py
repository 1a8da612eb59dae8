"""A dataset with its players and rewards: the run's one, a part of a mix, or a set to evaluate."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from rollout.config import components, functions
from rollout.config.components import COMPONENT, Node
from rollout.config.keys import DATASET_KEYS, keys_of, with_keys
from rollout.config.rewards import EXAMPLE_REWARD, RewardSource, reward_sources
from rollout.data.dataset import DatasetOptions
from rollout.data.task import EvalOptions
from rollout.engine.options import Options
from rollout.environments.per_sample import Environments, EpisodeOptions
from rollout.environments.toolbox import schemas_of
from rollout.errors import BadInput, InputError, OptionName, UnknownKeys
from rollout.evaluation import PassOptions
from rollout.models.tokenizers import Tokenizer
from rollout.schema import checked

_NAME = re.compile(r"[\w-]+")
_TAKEN_NAMES = ("reward", "eval", "logged", "lowest", "loss")  # they start other metrics' names
_DATASET_KEY = re.compile(rf"\bdataset\.(?=(?:{'|'.join(DATASET_KEYS)})\b)")
# These belong to the environments, which a set may share with a part.
_NOT_FOR_ONE_SET = ("environment_timeout", "max_tool_result_chars")


@dataclass(kw_only=True)
class Players:
    """The keys that say what answers the policy, as a config has them."""

    environment: Any = None
    environment_factory: Any = None
    agent: Any = None
    tools: Any = None

    def __post_init__(self) -> None:
        """Check them, and import the tools' ``functions`` and the ``factories``."""
        self.functions = [
            node
            if isinstance(node, dict) and COMPONENT not in node
            else functions.function(key, node)
            for key, node in components.list_by_key("tools", self.tools).items()
        ]
        schemas_of(self.functions)  # which refuses a tool that has none
        key, node = "environment_factory", self.environment_factory
        self.factories: dict[Any, Any] = {}
        if isinstance(node, dict) and COMPONENT not in node:
            self.factories = {x: functions.function(f"{key}.{x}", node[x]) for x in node}
        elif node:
            self.factories = {None: functions.function(key, node)}
        for key in ("environment", "agent"):
            if (node := getattr(self, key)) is not None:
                setattr(self, key, node := functions.as_node(node))
                functions.check_player(key, node)
        if self.environment and self.factories:
            raise InputError("set environment or environment_factory, and not both")
        for key in ("environment", "environment_factory", "tools"):
            if self.agent and getattr(self, key):
                problem = "cannot be used with agent, which runs its own conversation"
                raise InputError(f"{key} {problem}")

    @property
    def has_tools(self) -> bool:
        return any(map(callable, self.functions)) or bool(self.factories)

    @property
    def may_give_rewards(self) -> bool:
        return bool(self.agent or self.factories)

    def build(
        self, tokenizer: Tokenizer, sampling: Options, parser: Node | None, limits: EpisodeOptions
    ) -> Environments:
        return Environments(
            tokenizer,
            sampling,
            tools=self.functions,
            tool_parser=functions.function_or_instance("tool_parser", parser) if parser else None,
            function=functions.build_player("environment", self.environment),
            agent=functions.build_player("agent", self.agent),
            episode_options=limits,
            factories=self.factories,
        )


PLAYER_KEYS = [x.name for x in fields(Players)]


@dataclass(kw_only=True)
class Part:
    key: str = ""  # such as datasets.math. The run's one dataset has none
    dataset: DatasetOptions
    players: Players
    sampling: Options
    rewards: list[RewardSource] = field(default_factory=list)  # with the run's own
    weight: float = 1
    passing: PassOptions = field(default_factory=PassOptions)

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards) or self.players.may_give_rewards

    def evaluated(self, options: EvalOptions) -> "Part":
        """The same, sampled as an evaluation is."""
        sampling = replace(self.sampling, n=options.n)
        if options.temperature is not None:
            sampling.temperature = options.temperature
        return replace(self, sampling=sampling, passing=options)


def read_mix(plain: Part, datasets: Any, options: EvalOptions) -> tuple[list[Part], list[Part]]:
    """The parts of ``datasets``, or else ``plain``, and the sets of ``eval.datasets``."""
    nodes = _named_nodes("datasets", datasets, ["weight"])
    parts = [_part(f"datasets.{name}", plain, node) for name, node in nodes.items()]
    if parts and options.source:
        raise InputError("eval.source serves one dataset. With datasets, use eval.datasets.")
    sampling_keys = [key for key in keys_of(Options) if key not in _NOT_FOR_ONE_SET]
    sets = _named_nodes("eval.datasets", options.datasets, [*sampling_keys, *keys_of(PassOptions)])
    trained_on = nodes or {"": vars(plain.dataset)}
    return parts or [plain], [_set(x, sets[x], trained_on, plain, options) for x in sets]


def _set(name: str, node: Node, parts: dict[str, Node], plain: Part, options: EvalOptions) -> Part:
    """A set starts from the part of its name, or from the keys that all parts share."""
    key = f"eval.datasets.{name}"
    if not node.keys() & {"source", "split", "name"}:
        raise InputError(f"{key} needs a source, or another split of the training data")
    first, *others = [parts[name]] if name in parts else parts.values()
    dropped = ("weight", "limit", *(("name", "split") if "source" in node else ()))
    shared = {k: x for k, x in first.items() if all(each.get(k) == x for each in others)}
    shared = {k: x for k, x in shared.items() if k not in dropped}
    part = _part(key, plain.evaluated(options), {"limit": options.limit} | shared | node)
    with naming_part(key):
        part.sampling = with_keys(part.sampling, node)
        pass_at = None if "n" in node else options.pass_at
        passing = PassOptions(pass_threshold=options.pass_threshold, pass_at=pass_at)
        part.passing = with_keys(passing, node)
        part.passing.require_enough_samples(part.sampling.n)
        if part.sampling.temperature == 0 and part.sampling.n > 1:
            raise InputError("temperature is 0, so all of the n samples would be alike")
    return part


def _named_nodes(key: str, nodes: Any, more_keys: Sequence[str]) -> dict[str, Node]:
    """A source alone stands for a part, and ``null`` for none."""
    if not isinstance(nodes, dict | None):
        raise InputError(f"{key} holds datasets by name, as in {key}.math.source=math.jsonl")
    known, found = [*DATASET_KEYS, *PLAYER_KEYS, "rewards", *more_keys], {}
    for name, node in (nodes or {}).items():
        if not _NAME.fullmatch(str(name)) or name in _TAKEN_NAMES:
            raise InputError(
                f"{key}: {name!r} cannot be a name. Use letters, digits, _ and -, and none of "
                f"{', '.join(_TAKEN_NAMES)}."
            )
        if node is not None:
            found[str(name)] = node if isinstance(node, dict) else {"source": node}
            components.require_known(f"{key}.{name}", found[str(name)], known)
    return found


def _part(key: str, plain: Part, node: Mapping[str, Any]) -> Part:
    listed = components.list_by_key(f"{key}.rewards", node.get("rewards"), EXAMPLE_REWARD)
    rewards = reward_sources(listed, plain.rewards)
    with naming_part(key):
        players = replace(plain.players, **{x: node[x] for x in PLAYER_KEYS if x in node})
        if node.get("source") is None and not players.may_give_rewards:
            raise InputError("dataset.source is missing")
        return replace(
            plain,
            key=key,
            dataset=with_keys(DatasetOptions(), node),
            players=players,
            rewards=rewards,
            weight=checked("weight", node.get("weight", 1), float, above=0),
        )


@contextmanager
def naming_part(key: str) -> Iterator[None]:
    """Errors in the block are worded for a run on one dataset. Make them name this part."""
    try:
        yield
    except BadInput as error:
        if key:
            if isinstance(error, UnknownKeys):
                error.problems = {f"{key}.{name}": x for name, x in error.problems.items()}
            error.parts = [
                x if isinstance(x, OptionName) else _DATASET_KEY.sub(f"{key}.", x)
                for x in error.parts
            ]
            if not str(error).startswith(key):
                error.prefix(f"{key}: ")
        raise
