"""A reward function and its arguments, in our own convention, in TRL's and in verl's."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from rollout.components import without_partial
from rollout.components.columns import ColumnFunction
from rollout.components.paths import cell_at, has_cell
from rollout.rewards.text import as_messages
from rollout.rewards.workers import WorkerPool
from rollout.train.data import Sample

TEXT_ARGUMENTS = ("prompts", "completions")
ENVIRONMENTS = "environments"  # given only in a run with an environment_factory
CONVERSATIONS = "conversations"  # given only in a run with an environment
# These two kinds go only to a function that names them, so ``**columns`` holds only columns.
ID_ARGUMENTS = ("prompt_ids", "completion_ids", "response_masks", "final_answers")
TRAINER_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")  # one value for the whole batch

# verl calls a function once per sample with these names, or once per batch with their plurals.
VERL_TEXT, VERL_TEXTS = "solution_str", "solution_strs"
_VERL_COLUMNS = {
    "data_source": "data_source",
    "ground_truth": "reward_model.ground_truth",
    "extra_info": "extra_info",
}
_LIST_OF_CHATS = re.compile(
    r"(typing\.)?list\[(typing\.)?list\[(typing\.)?dict[^|]*", re.IGNORECASE
)


class Reward(ColumnFunction):
    """One of a run's reward functions, which is called once per batch."""

    workers: WorkerPool | None = None
    seconds = math.inf  # the limit of one call in this process. Workers keep their own
    timeout_score: float | None = None  # without one, a sample fails if its call times out
    logs_timeouts = False
    is_per_sample = False  # whether each sample gets a call of its own, and a limit of its own

    def __init__(
        self,
        name: str,
        weight: float,
        function: Callable[..., Any],
        *,
        has_turns: bool = False,
        has_episodes: bool = False,
        bindings: Mapping[str, str] | None = None,
    ) -> None:
        provided = [*TEXT_ARGUMENTS, *ID_ARGUMENTS]
        if has_turns:
            provided.append(CONVERSATIONS)
        if has_episodes:
            provided.append(ENVIRONMENTS)
        super().__init__(f"the reward {name}", function, provided, bindings)
        self.name, self.weight = name, weight
        self.columns = [column for column in self.columns if column not in TRAINER_ARGUMENTS]
        self._named = set(self.parameters)
        if self.takes_all:  # as in kwargs["trainer_state"]
            self._named.update(_texts_in_code(function))
        completions = self.parameters.get("completions")
        self._wants_messages = bool(
            completions and _LIST_OF_CHATS.fullmatch(str(completions.annotation))
        )

    @property
    def is_async(self) -> bool:
        function = without_partial(self.function)
        return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def call(self, samples: Sequence[Sample], from_trainer: Mapping[str, Callable[[], Any]]) -> Any:
        """What the function returns, which may be awaitable. ``from_trainer`` makes its values."""
        columns = as_columns([self._copy_of_arguments(sample) for sample in samples])
        function = self.workers or self.function
        return function(**self._trainer_arguments(from_trainer) | columns)

    def explain_missing(self, name: str, row: Mapping[str, Any]) -> str:
        if name == CONVERSATIONS:
            return f"{name} needs an environment, or a column of that name"
        example = _VERL_COLUMNS["ground_truth"]
        path = example if has_cell(row, example) else "COLUMN"
        advice = f"To fill it from another, add columns: {{{name}: {path}}} to the reward."
        return f"{super().explain_missing(name, row)} {advice}"

    def _trainer_arguments(self, from_trainer: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        return {name: make() for name, make in from_trainer.items() if name in self._named}

    def _copy_of_arguments(self, sample: Sample) -> dict[str, Any]:
        """The function may write to them. An environment is the object itself."""
        return copy.deepcopy(self._arguments(sample), {id(sample.environment): sample.environment})

    def _arguments(self, sample: Sample) -> dict[str, Any]:
        """What the function takes of all that is known about one sample."""
        return {
            name: value
            for name, value in self._offered(sample).items()
            if name in self._named or (self.takes_all and name not in ID_ARGUMENTS)
        }

    def _offered(self, sample: Sample) -> dict[str, Any]:
        prompt = sample.example.prompt
        completion: Any = sample.text
        if self._wants_messages or not isinstance(prompt, str):  # as in TRL
            prompt = as_messages(prompt, "user")
            completion = list(sample.messages)
        offered = self.bind(sample.example.columns) | {
            "prompts": prompt,
            "completions": completion,
            "prompt_ids": sample.example.tokens,
            "completion_ids": sample.tokens,
            "response_masks": sample.response_mask,
            "final_answers": sample.final_answer,
        }
        if sample.has_turns:
            offered[CONVERSATIONS] = sample.messages
        if sample.environment is not None and self.workers is None:
            offered[ENVIRONMENTS] = sample.environment
        return offered


class VerlReward(Reward):
    """A ``compute_score`` function of verl's, for one sample or for a batch."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._takes_one = self.is_per_sample = VERL_TEXT in self.parameters
        self._suffix = "" if self._takes_one else "s"
        self.columns = [name for name in self.columns if name != VERL_TEXT + self._suffix]

    def bind(self, row: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {"extra_info" + self._suffix: {}}  # verl's own default
        for name, path in _VERL_COLUMNS.items():
            for candidate in (path, name):  # a column of the argument's own name wins
                if has_cell(row, candidate):
                    found[name + self._suffix] = cell_at(row, candidate)
        return super().bind(row) | {
            name: x for name, x in found.items() if name not in self.bindings
        }

    def call(self, samples: Sequence[Sample], from_trainer: Mapping[str, Callable[[], Any]]) -> Any:
        if not self._takes_one:
            return super().call(samples, from_trainer)
        (sample,), function = samples, self.workers or self.function
        result = function(**self._trainer_arguments(from_trainer) | self._copy_of_arguments(sample))
        return _in_a_list(result) if inspect.isawaitable(result) else [result]

    def _arguments(self, sample: Sample) -> dict[str, Any]:
        offered = self._offered(sample) | {VERL_TEXT + self._suffix: sample.text}
        verls = [name + self._suffix for name in _VERL_COLUMNS] if self.takes_all else []
        wanted = {*self.parameters, *self.bindings, *verls}
        return {name: value for name, value in offered.items() if name in wanted}


def as_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A list for each name in any of the rows, with ``None`` where a row lacks it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def names_samples(parameters: Mapping[str, Any]) -> bool:
    """Whether these parameters ask for the samples by our names, which are also TRL's."""
    return bool({"completions", CONVERSATIONS, ENVIRONMENTS, *ID_ARGUMENTS} & set(parameters))


def is_verls(parameters: Mapping[str, Any]) -> bool:
    """Whether a function with these parameters follows verl's convention."""
    return bool({VERL_TEXT, VERL_TEXTS} & set(parameters)) and not names_samples(parameters)


async def _in_a_list(awaitable: Any) -> list[Any]:
    return [await awaitable]


def _texts_in_code(function: Any) -> Iterator[str]:
    """Those ``ID_ARGUMENTS`` and ``TRAINER_ARGUMENTS`` that stand in its code as strings."""
    function = without_partial(function)
    if not inspect.isroutine(function):
        function = getattr(function, "forward", type(function).__call__)
    constants = [getattr(inspect.unwrap(function), "__code__", None)]
    # The list grows, as comprehensions and inner functions have their own code.
    for constant in constants:
        if isinstance(constant, CodeType):
            constants += constant.co_consts
        elif isinstance(constant, str) and constant in (*ID_ARGUMENTS, *TRAINER_ARGUMENTS):
            yield constant
