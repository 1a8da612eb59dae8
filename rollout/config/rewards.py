"""From a config's ``rewards`` to the objects that a run calls."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from rollout.config import components, saved
from rollout.config.components import COMPONENT, Node, is_object, name_of
from rollout.config.loader import Loader, ModelSource
from rollout.config.readers import Reader
from rollout.environments.per_sample import Environments
from rollout.errors import InputError, InputTypeError, literal
from rollout.rewards import conventions
from rollout.rewards.calling import AGENT, Reward
from rollout.rewards.conventions import ENVIRONMENTS, ByName, convention_of
from rollout.rewards.judging import Judge, judge
from rollout.rewards.models import classifier, reward_model
from rollout.rewards.workers import WorkerPool
from rollout.schema import checked
from rollout.terminal import say
from rollout.usercode import kwargs_name, named_parameters
from rollout.usercode.background import result_of

EXAMPLE_REWARD = "{_component_: my.function}"
# Keys of a reward's node that are no arguments of its function, unless it names one of the second.
_ALWAYS_OURS = ("name", "weight")
_USUALLY_OURS = ("columns", "workers", "time_limit", "timeout_score")
_SECONDS_IN_A_WORKER, _SECONDS_FOR_A_BATCH = 60.0, 1200.0  # the default limits of one call
_SHOWN_AT_EACH_END = 300  # characters


class RewardSource:
    """One entry of ``rewards``, split into our keys and the component's. Making it checks both."""

    def __init__(self, key: str, node: Node) -> None:
        self.key, self.written, self.component = key, node, components.resolve(key, node)
        parameters = named_parameters(self.component)
        has_model = isinstance(node.get("model"), dict)
        our_keys = [*_ALWAYS_OURS, *(name for name in _USUALLY_OURS if name not in parameters)]
        ours = {name: node.get(name) for name in our_keys + ["checkpointer"] * has_model}
        self.node = {name: value for name, value in node.items() if name not in ours}
        saved_name = saved.name_for(key, node[COMPONENT])
        self.name = str(ours["name"] or saved_name.replace(":", ".").rpartition(".")[2])
        self.weight = checked(f"{key}.weight", node.get("weight", 1), float)
        # A reward is called on each batch. Any other component is called once, to build one.
        takes_samples = convention_of(self.component) or kwargs_name(self.component)
        self.is_function = bool(takes_samples) and not inspect.isclass(self.component)
        looks_like_one = parameters.keys() & {"prompts", "completion"}
        if looks_like_one and inspect.isfunction(self.component) and not self.is_function:
            raise InputError(f"{key}: {name_of(node)} must take an argument named completions")
        components.check(
            key,
            self.node,
            supplied=list(parameters) if self.is_function else ["device"],  # or the dataset's
            recipe_keys=_ALWAYS_OURS + _USUALLY_OURS,
            named_only=self.is_function,  # its **kwargs would swallow a mistyped key
        )
        self.bindings = bindings = ours.get("columns") or {}
        if not (isinstance(bindings, dict) and all(isinstance(x, str) for x in bindings.values())):
            example = "{solution: reward_model.ground_truth}"
            raise InputError(f"{key}.columns must give a column for each argument, as in {example}")
        self._read_limits(ours)
        self.model = None
        if has_model:
            if self.component in (classifier, judge):
                kind = self.component.__name__
                raise InputError(f"{key}.model must be the {kind}'s name or its folder")
            self.model = ModelSource(
                f"{key}.model", node["model"], ours["checkpointer"], f"{key}.checkpointer"
            )
            self.model.check()

    def _read_limits(self, ours: Node) -> None:
        key = self.key
        workers, seconds, score = map(ours.get, ("workers", "time_limit", "timeout_score"))
        if (workers or seconds) and self.component in (reward_model, classifier):
            name = "workers" if workers else "time_limit"
            raise InputError(
                f"{key}.{name}: a reward model runs in batches, in the trainer's process"
            )
        if (workers or seconds or score is not None) and self.component is judge:
            problem = "takes timeout, and no workers, time_limit or timeout_score"
            raise InputError(f"{key}: a judge {problem}")
        self.workers = checked(f"{key}.workers", workers, int | None, at_least=1, at_most=1024)
        if workers or seconds != math.inf:
            seconds = checked(f"{key}.time_limit", seconds, float | None, above=0, at_most=1e6)
        self.seconds = seconds
        self.timeout_score = checked(f"{key}.timeout_score", score, float | None)

    def build(self, loader: Loader, further: Sequence[str], stack: ExitStack) -> Reward:
        key, function = self.key, self._function(loader)
        kind = convention_of(function) or ByName
        adapter = kind(f"the reward {self.name}", function, further, self.bindings)
        for name in self.bindings:
            if name in conventions.SAMPLE_ARGUMENTS:
                raise InputError(f"{key}.columns.{name}: that argument comes from the samples")
            if name not in adapter.columns and adapter.kwargs_name is None:
                raise InputError(f"{key}.columns.{name}: {adapter.label} takes no such argument")
        reward = Reward(self.name, adapter, self.weight, timeout_score=self.timeout_score)
        reward.logs_timeouts = (self.workers, self.seconds, self.timeout_score) != (None,) * 3
        if self.workers is None:
            is_a_model = isinstance(function, classifier | reward_model | Judge)  # none hangs
            reward.seconds = self.seconds or (math.inf if is_a_model else _SECONDS_FOR_A_BATCH)
            return reward
        if ENVIRONMENTS in adapter.parameters:
            raise InputError(f"{key}.workers: {ENVIRONMENTS} cannot be sent to another process")
        adapter.provided = [name for name in adapter.provided if name != ENVIRONMENTS]
        pool = WorkerPool(key, function, self.workers, self.seconds or _SECONDS_IN_A_WORKER)
        reward.workers, reward.is_per_episode = stack.enter_context(closing(pool)), True
        return reward

    def _function(self, loader: Loader) -> Callable[..., Any]:
        key, node = self.key, dict(self.node)
        # A model from the caller of rollout.fit stays whole, since the caller goes on using it.
        is_model = self.component in (classifier, reward_model)
        is_sharded = is_model and loader.ranks.size > 1 and not is_object(node["model"])
        if self.model is not None:
            node["model"] = loader.load_reader(self.model, to_shard=is_sharded)
        elif is_sharded:
            with components.blamed(key, node):
                node["model"] = loader.shard(loader.load_classifier(key, node["model"]))
        if self.is_function:
            arguments = components.arguments(node)
            return partial(self.component, **arguments) if arguments else self.component
        function = components.build(key, node, device=loader.device)
        if not callable(function):
            raise InputTypeError(f"{key}: {name_of(node)} is no reward, and does not return one")
        if is_sharded:
            function.sharded_over = loader.ranks
            if self.model is not None:  # only now, as it has checked the whole head
                loader.shard(function.model)
        elif isinstance(function, reward_model) and self.model is None:
            loader.readers.append(Reader(key, function.model))
        return function


def reward_sources(
    nodes: Mapping[str, Any], inherited: Sequence[RewardSource] = ()
) -> list[RewardSource]:
    """The nodes come by their config keys. A part's follow those that it inherits from the run."""
    sources = list(inherited)
    for key, node in nodes.items():
        source = RewardSource(key, node)
        if any(source.name == other.name for other in sources):
            raise InputError(f"two rewards are named {source.name}, so set {key}.name")
        sources.append(source)
    return sources


def build_rewards(
    sources: Mapping[str, Sequence[RewardSource]],
    environments: Mapping[str, Environments],
    loader: Loader,
    stack: ExitStack,
) -> list[Reward]:
    """The config's rewards, and then the environments' own. Closing ``stack`` ends any workers.

    The two mappings go by the tasks' keys. A reward that several have alike is built once.
    """

    def further(keys: Sequence[str]) -> list[str]:
        own = [environments[key] for key in keys]
        offered = {
            conventions.CONVERSATIONS: any(x.has_turns for x in own),
            ENVIRONMENTS: any(x.factories for x in own),
            conventions.RESULTS: any(x.has_agent for x in own),
        }
        return list(filter(offered.get, offered))

    rewards, built = [], list[Node]()
    for source in (source for each in sources.values() for source in each):
        if source.written not in built:
            built.append(source.written)
            keys = [k for k, own in sources.items() if any(x.written == built[-1] for x in own)]
            rewards.append(replace(source.build(loader, further(keys), stack), parts=keys))
    for cls in dict.fromkeys(cls for x in environments.values() for cls in x.rewarding_classes):
        keys = [key for key, each in environments.items() if cls in each.rewarding_classes]
        name, seconds = cls.__name__, environments[keys[0]].seconds
        if any(reward.name == name and set(reward.parts) & set(keys) for reward in rewards):
            raise InputError(f"an environment and another reward are both named {name}")
        adapter = ByName(f"the reward {name}", partial(_own_reward, cls), further(keys))
        rewards.append(Reward(name, adapter, seconds=seconds, is_per_episode=True, parts=keys))
    if any(x.name == AGENT and environments[key].has_agent for x in rewards for key in x.parts):
        raise InputError(f"what the agent returns is the reward {AGENT}, so rename the other")
    return rewards


def _own_reward(cls: Any, /, *, environments: list[Any]) -> list[Any]:
    return [result_of(each.get_reward()) if type(each) is cls else None for each in environments]


def show_input(reward: Reward, prompt: Any) -> None:
    """A reward model that reads samples in the wrong format scores them all alike."""
    if isinstance(reward.adapter.function, classifier):
        text = reward.adapter.function.input_text(prompt, "COMPLETION")
        if len(text) > 2 * _SHOWN_AT_EACH_END:
            text = f"{text[:_SHOWN_AT_EACH_END]} ... {text[-_SHOWN_AT_EACH_END:]}"
        say(f"The reward {reward.name} reads a sample as {literal(text)}")
