"""From a config's ``rewards`` to functions that can be called."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from rollout import components, live_objects
from rollout.components import COMPONENT, Node
from rollout.components.background import result_of
from rollout.components.models import ModelSource
from rollout.distributed.groups import Group
from rollout.environments.building import Interaction
from rollout.errors import InputError, InputTypeError
from rollout.rewards.function import (
    ENVIRONMENTS,
    ID_ARGUMENTS,
    TEXT_ARGUMENTS,
    Reward,
    VerlReward,
    is_verls,
    names_samples,
)
from rollout.rewards.models import classifier, reward_model
from rollout.rewards.workers import WorkerPool
from rollout.schema import checked

_RECIPE_KEYS = ("name", "weight", "columns")  # in a reward's node, but no arguments of its function
_WORKER_KEYS = ("workers", "time_limit", "timeout_score")  # likewise
_SECONDS_IN_A_WORKER, _SECONDS_FOR_A_BATCH = 60.0, 1200.0  # the default limits of one call


class _Limits(NamedTuple):
    workers: int | None
    seconds: float | None
    timeout_score: float | None


class ModelLoader(Protocol):
    device: torch.device
    group: Group

    def load_reward_model(self, source: ModelSource, to_shard: bool) -> nn.Module: ...
    def note_reader(self, key: str, model: nn.Module) -> None: ...
    def load_classifier(self, key: str, name: str) -> nn.Module: ...
    def shard(self, model: nn.Module) -> nn.Module: ...


def reward_nodes(rewards: Any) -> dict[str, Any]:
    """The nodes in a config's ``rewards``, by the keys that errors give them."""
    return components.list_by_key("rewards", rewards, example="{_component_: my.function}")


def check_rewards(nodes: Mapping[str, Any]) -> None:
    """Refuse what is wrong with the rewards' nodes, which come by their config keys."""
    names: set[str] = set()
    for key, node in nodes.items():
        _check_reward(key, node)
        if (name := _name(node)) in names:
            raise InputError(f"two rewards are named {name}, so set {key}.name")
        names.add(name)


def build_rewards(
    nodes: Mapping[str, Node],
    loader: ModelLoader,
    interaction: Interaction,
    stack: ExitStack,
) -> list[Reward]:
    """The config's rewards, and then the environments' own. Closing ``stack`` ends any workers."""
    kinds: dict[str, Any] = {
        "has_turns": interaction.has_turns,
        "has_episodes": interaction.factories is not None,
    }
    rewards = []
    for key, node in nodes.items():
        function = _build_function(key, node, loader)
        kind = VerlReward if is_verls(components.named_parameters(function)) else Reward
        weight, bindings = node.get("weight", 1), _bindings(key, node)
        reward = kind(_name(node), weight, function, bindings=bindings, **kinds)
        _require_takes_bindings(key, reward)
        _set_limits(key, reward, _limits(key, node), stack)
        if isinstance(function, reward_model) and not _model_source(key, node):
            loader.note_reader(key, function.model)  # the caller of rollout.fit has built it
        rewards.append(reward)
    if interaction.factories is None:
        return rewards
    for cls in interaction.factories.rewarding_classes:
        if any(reward.name == cls.__name__ for reward in rewards):
            raise InputError(f"an environment and another reward are both named {cls.__name__}")
        rewards.append(reward := Reward(cls.__name__, 1, partial(_own_reward, cls), **kinds))
        reward.is_per_sample, reward.seconds = True, interaction.factories.seconds
    return rewards


def _set_limits(key: str, reward: Reward, limits: _Limits, stack: ExitStack) -> None:
    reward.timeout_score, reward.logs_timeouts = limits.timeout_score, any(limits)
    if limits.workers is None:
        is_a_model = isinstance(reward.function, classifier | reward_model)  # which never hangs
        reward.seconds = limits.seconds or (math.inf if is_a_model else _SECONDS_FOR_A_BATCH)
        return
    if ENVIRONMENTS in reward.parameters:
        raise InputError(f"{key}.workers: {ENVIRONMENTS} cannot be sent to another process")
    pool = WorkerPool(key, reward.function, limits.workers, limits.seconds or _SECONDS_IN_A_WORKER)
    reward.workers, reward.is_per_sample = stack.enter_context(closing(pool)), True


def _build_function(key: str, node: Node, loader: ModelLoader) -> Callable[..., Any]:
    component, own_node = components.resolve(key, node), _without_recipe_keys(key, node)
    # A model from the caller of rollout.fit stays whole, since the caller goes on using it.
    is_callers = live_objects.is_instance(node.get("model"))
    if component in (classifier, reward_model) and loader.group.size > 1 and not is_callers:
        return _build_sharded(key, node, loader)
    if (source := _model_source(key, node)) and not (is_callers and component is classifier):
        own_node["model"] = loader.load_reward_model(source, to_shard=False)
    if _is_reward_function(component):
        arguments = components.arguments(own_node)
        return partial(component, **arguments) if arguments else component
    function = components.build(key, own_node, device=loader.device)
    if not callable(function):
        raise InputTypeError(f"{key}: {node[COMPONENT]} is no reward, and does not return one")
    return function


def _build_sharded(key: str, node: Node, loader: ModelLoader) -> Callable[..., Any]:
    """A ``classifier`` or a ``reward_model``, whose model is spread over the ranks."""
    own_node = _without_recipe_keys(key, node)
    if components.resolve(key, node) is classifier:
        with components.blamed(key, node):
            own_node["model"] = loader.shard(loader.load_classifier(key, node["model"]))
        reward = components.build(key, own_node)
    else:
        if source := _model_source(key, node):
            own_node["model"] = loader.load_reward_model(source, to_shard=True)
        reward = components.build(key, own_node)  # it checks the head, which must still be whole
        loader.shard(reward.model)
    reward.sharded_over = loader.group
    return reward


def _own_reward(cls: Any, /, *, environments: list[Any]) -> list[Any]:
    return [result_of(each.get_reward()) if type(each) is cls else None for each in environments]


def _limits(key: str, node: Node) -> _Limits:
    own_keys = _without_recipe_keys(key, node)
    workers, seconds, score = (None if x in own_keys else node.get(x) for x in _WORKER_KEYS)
    if (workers or seconds) and components.resolve(key, node) in (reward_model, classifier):
        name = "workers" if workers else "time_limit"
        raise InputError(f"{key}.{name}: a reward model runs in batches, in the trainer's process")
    if workers is not None:
        workers = checked(f"{key}.workers", workers, int, at_least=1, at_most=1024)
    if seconds is not None and (workers or seconds != math.inf):
        seconds = checked(f"{key}.time_limit", seconds, float, above=0, at_most=1e6)
    if score is not None:
        score = checked(f"{key}.timeout_score", score, float)
    return _Limits(workers, seconds, score)


def _check_reward(key: str, node: Node) -> None:
    component = components.resolve(key, node)
    checked(f"{key}.weight", node.get("weight", 1), float)
    parameters, is_function = components.named_parameters(component), _is_reward_function(component)
    looks_like_one = inspect.isfunction(component) and {"prompts", "completion"} & set(parameters)
    if looks_like_one and not is_function:
        raise InputError(f"{key}: {node[COMPONENT]} must take an argument named completions")
    components.check(
        key,
        _without_recipe_keys(key, node),
        supplied=list(parameters) if is_function else ["device"],  # the dataset may hold any
        recipe_keys=_RECIPE_KEYS + _WORKER_KEYS,
        named_only=is_function,  # its **kwargs are for columns, and would swallow a mistyped key
    )
    _bindings(key, node)
    _limits(key, node)
    if source := _model_source(key, node):
        if component is classifier and not live_objects.is_instance(source.node):
            raise InputError(f"{key}.model must be the classifier's name or its folder")
        source.check()


def _bindings(key: str, node: Node) -> dict[str, str]:
    """The node's ``columns``: for some of the reward's arguments, the column that fills them."""
    if "columns" in _without_recipe_keys(key, node):
        return {}
    bindings = node.get("columns") or {}
    if not (isinstance(bindings, dict) and all(isinstance(x, str) for x in bindings.values())):
        example = "{solution: reward_model.ground_truth}"
        raise InputError(f"{key}.columns must give a column for each argument, as in {example}")
    return bindings


def _require_takes_bindings(key: str, reward: Reward) -> None:
    for name in reward.bindings:
        if name in (*TEXT_ARGUMENTS, *ID_ARGUMENTS):
            raise InputError(f"{key}.columns.{name}: that argument comes from the samples")
        if name not in reward.columns and not reward.takes_all:
            raise InputError(f"{key}.columns.{name}: {reward.label} takes no such argument")


def _is_reward_function(component: Callable[..., Any]) -> bool:
    """Whether it is called on each batch. Any other component is called once, to build a reward."""
    parameters = components.named_parameters(component)
    takes_samples = names_samples(parameters) or is_verls(parameters)
    return (takes_samples or components.takes_kwargs(component)) and not inspect.isclass(component)


def _name(node: Node) -> str:
    return str(node.get("name") or str(node[COMPONENT]).replace(":", ".").rpartition(".")[2])


def _model_source(key: str, node: Node) -> ModelSource | None:
    """The reward's ``model``, if that is a component which the recipe must load."""
    if not isinstance(node.get("model"), dict):
        return None
    checkpointer = node.get("checkpointer")
    return ModelSource(f"{key}.model", node["model"], checkpointer, f"{key}.checkpointer")


def _without_recipe_keys(key: str, node: Node) -> Node:
    recipe_keys = {*_RECIPE_KEYS, *_WORKER_KEYS}
    if isinstance(node.get("model"), dict):
        recipe_keys.add("checkpointer")
    # The component may have an argument of one of these names.
    own_arguments = components.named_parameters(components.resolve(key, node))
    recipe_keys -= {"columns", *_WORKER_KEYS} & own_arguments.keys()
    return {name: value for name, value in node.items() if name not in recipe_keys}
