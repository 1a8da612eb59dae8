"""How a user's reward function takes its arguments: by our names, which are TRL's, or by verl's."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollout.models.chat import as_messages
from rollout.models.image_files import with_pixels
from rollout.models.images import plain_ids
from rollout.rewards.episodes import Episode
from rollout.usercode import named_parameters, without_partial
from rollout.usercode.columns import ColumnFunction, cell_at, has_cell

ENVIRONMENTS = "environments"  # given only in a run with an environment_factory
RESULTS = "results"  # given only in a run with an agent
CONVERSATIONS = "conversations"  # given only in a run with turns
# A ``**columns`` gets neither of these two kinds. Any other ``**`` gets them too, as in TRL.
_ID_ARGUMENTS = ("prompt_ids", "completion_ids", "response_masks", "final_answers")
_TRAINER_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")  # one value for the whole call
SAMPLE_ARGUMENTS = ("prompts", "completions", *_ID_ARGUMENTS)
_VERL_COLUMNS = {
    "data_source": "data_source",
    "ground_truth": "reward_model.ground_truth",
    "extra_info": "extra_info",
}
_LIST_OF_CHATS = re.compile(r"(?i)(typing\.)?list\[(typing\.)?list\[(typing\.)?dict[^|]*")
FromTrainer = Mapping[str, Callable[[], Any]]  # it makes the value of each of the trainer's


class ByName(ColumnFunction):
    """A function that takes a list with an entry per episode for each argument that it names.

    Args:
        further: Which of ``conversations``, ``environments`` and ``results`` the run has.
    """

    takes_one = False  # whether each episode needs a call of its own

    def __init__(
        self,
        label: str,
        function: Callable[..., Any],
        further: Sequence[str] = (),
        bindings: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(label, function, [*SAMPLE_ARGUMENTS, *further], bindings)
        self.columns = [column for column in self.columns if column not in _TRAINER_ARGUMENTS]
        inner = without_partial(function)
        is_declared = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))
        self.is_async = is_declared or getattr(inner, "returns_coroutine", False)
        annotation = getattr(self.parameters.get("completions"), "annotation", "")
        self._wants_messages = bool(_LIST_OF_CHATS.fullmatch(str(annotation)))

    def call(self, function: Any, episodes: Sequence[Episode], from_trainer: FromTrainer) -> Any:
        """What ``function``, which may stand in for its own, returns. That may be awaitable."""
        arguments = {name: make() for name, make in from_trainer.items() if self.takes(name)}
        rows = [self._arguments(episode) for episode in episodes]
        if self.takes_one:
            result = function(**arguments | rows[0])
            return _in_a_list(result) if inspect.isawaitable(result) else [result]
        names = dict.fromkeys(name for row in rows for name in row)
        return function(**arguments | {name: [row.get(name) for row in rows] for name in names})

    def takes(self, name: str) -> bool:
        is_extra = name in (*_ID_ARGUMENTS, *_TRAINER_ARGUMENTS) and name not in self.parameters
        return super().takes(name) and not (is_extra and self.kwargs_name == "columns")

    def explain_missing(self, name: str, row: Mapping[str, Any]) -> str:
        if name == CONVERSATIONS:
            return f"{name} needs an environment, or a column of that name"
        example = _VERL_COLUMNS["ground_truth"]
        path = example if has_cell(row, example) else "COLUMN"
        advice = f"To fill it from another, add columns: {{{name}: {path}}} to the reward."
        return f"{super().explain_missing(name, row)} {advice}"

    def _arguments(self, episode: Episode) -> dict[str, Any]:
        """The function may write to them. An environment or a result is the object itself."""
        wanted = self.taken_from(self._offered(episode))
        copied = copy.deepcopy(wanted, {id(x): x for x in (episode.environment, episode.result)})
        return {k: x if k in (ENVIRONMENTS, RESULTS) else with_pixels(x) for k, x in copied.items()}

    def _offered(self, episode: Episode) -> dict[str, Any]:
        prompt, row = episode.example.prompt, episode.whole
        as_chat = self._wants_messages or not isinstance(prompt, str)  # as in TRL
        ids = list if getattr(self.function, "reads_images", False) else plain_ids
        known = {
            "prompts": as_messages(prompt, "user") if as_chat else prompt,
            "completions": list(episode.messages) if as_chat else episode.text,
            "prompt_ids": ids(row.prompt),
            "completion_ids": ids(row.completion),
            "response_masks": row.response_mask,
            "final_answers": episode.final_answer,
            CONVERSATIONS: episode.messages,
            ENVIRONMENTS: episode.environment,
            RESULTS: episode.result,
        }
        return self.bind(episode.example.columns) | {name: known[name] for name in self.provided}


class Verl(ByName):
    """A ``compute_score`` of verl's: for one episode, or with plural names for a batch."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.takes_one = "solution_str" in self.parameters
        self._suffix = "" if self.takes_one else "s"
        self.columns = [name for name in self.columns if name != "solution_str" + self._suffix]

    def takes(self, name: str) -> bool:
        is_verls = name in (each + self._suffix for each in _VERL_COLUMNS)
        is_asked_for = name in (*self.parameters, *self.bindings)
        return is_asked_for or (is_verls and super().takes(name))

    def bind(self, row: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {"extra_info" + self._suffix: {}}  # verl's own default
        for name, path in _VERL_COLUMNS.items():
            for candidate in (path, name):  # a column of the argument's own name wins
                if has_cell(row, candidate):
                    found[name + self._suffix] = cell_at(row, candidate)
        return super().bind(row) | {k: x for k, x in found.items() if k not in self.bindings}

    def _offered(self, episode: Episode) -> dict[str, Any]:
        return super()._offered(episode) | {"solution_str" + self._suffix: episode.text}


def convention_of(function: Callable[..., Any]) -> type[ByName] | None:
    """The adapter that its arguments ask for, if any of them names the episodes."""
    names = named_parameters(function).keys()
    if names & {"completions", CONVERSATIONS, ENVIRONMENTS, RESULTS, *_ID_ARGUMENTS}:
        return ByName
    return Verl if names & {"solution_str", "solution_strs"} else None


async def _in_a_list(awaitable: Any) -> list[Any]:
    return [await awaitable]
