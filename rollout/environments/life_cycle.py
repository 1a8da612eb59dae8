"""Environments with a life cycle: one object per sample, as TRL's ``environment_factory`` makes.

``reset`` starts it, and ``close`` ends it. ``step(turn)`` answers a turn, and ``get_reward`` scores
the sample. Its other public methods are tools. All but ``reset`` may be missing, and any
may be async.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout import components
from rollout.components.background import future_of
from rollout.components.deadlines import Deadline, TimedOut
from rollout.environments.calling import Turn
from rollout.environments.toolbox import Toolbox
from rollout.errors import USER_EXCEPTIONS, InputError, summarise, user_code
from rollout.models.chat import is_message

KEY = "environment_factory"
CHOICE_COLUMN = "environment"  # with several factories, it names each row's

DatasetRow = tuple[Any, Mapping[str, Any], str]  # its prompt, its other cells, and where it stands
MakeToolbox = Callable[[list[Any]], Toolbox | None]  # from an object's own tools


@dataclass(eq=False, kw_only=True)
class Episode:
    """One sample's environment."""

    value: Any = None  # the user's object
    observation: Any = None  # what its ``reset`` returned
    toolbox: Toolbox | None = None
    error: str | None = None  # if its ``reset`` timed out

    def reply(self, turn: Turn) -> Any:
        step = self.value.step if _is_step(self.value, "step") else None
        if self.toolbox is not None:
            return self.toolbox.environment(otherwise=step)(turn)
        return step(turn) if step else None


class Factories:
    """Makes the episodes of a run, and closes each, at the latest when the run ends.

    Args:
        factories: One under the name ``None``, or several by the names that the dataset uses.
        seconds: The time limit of each call of a factory, of ``reset`` and of ``close``.
    """

    def __init__(
        self, factories: Mapping[Any, Callable[[], Any]], make_toolbox: MakeToolbox, seconds: float
    ) -> None:
        self._factories, self._make_toolbox, self.seconds = factories, make_toolbox, seconds
        self._resets: dict[Any, Callable[..., Any]] = {}  # of each kind, for its signature
        self._open: dict[Episode, None] = {}
        self.schemas: dict[Any, list[dict[str, Any]]] = {}  # of each kind's tools
        self.rewarding_classes: dict[type, None] = {}  # those with a ``get_reward``
        try:
            for name in factories:
                episode = self._make(name)
                self.schemas[name] = episode.toolbox.schemas if episode.toolbox else []
                self._resets[name] = episode.value.reset
                if hasattr(episode.value, "get_reward"):
                    self.rewarding_classes[type(episode.value)] = None
        finally:
            self.close_all()

    @property
    def choice_columns(self) -> list[str]:
        """The column that chooses among the factories, if there are several."""
        return [] if None in self._factories else [CHOICE_COLUMN]

    def name_for(self, columns: Mapping[str, Any], where: str) -> Any:
        """Which of the factories a row of the dataset uses."""
        if None in self._factories:
            return None
        name = columns.get(CHOICE_COLUMN)
        if not (isinstance(name, str) and name in self._factories):
            raise InputError(
                f"{where}: the column {CHOICE_COLUMN!r} must name one of {KEY}'s "
                f"{', '.join(self._factories)}, and is {name!r:.80}"
            )
        return name

    def cells_read(self, columns: Mapping[str, Any], where: str) -> dict[str, Any]:
        """The cells that choose a row's factory, and those that its ``reset`` takes."""
        name = self.name_for(columns, where)
        return _taken_by(self._resets[name], columns) | dict.fromkeys(self.choice_columns, name)

    def start(self, rows: Sequence[DatasetRow]) -> list[Episode]:
        """Plain resets run in order, as they may draw random numbers. Async ones run together."""
        episodes, resets = [], list[tuple[Episode, Deadline, Future[Any], str]]()
        try:
            for prompt, columns, where in rows:
                name = self.name_for(columns, where)
                episodes.append(episode := self._make(name))
                cells = {key: x for key, x in columns.items() if key not in self.choice_columns}
                cells = copy.deepcopy(_taken_by(episode.value.reset, cells | {"prompt": prompt}))
                deadline = Deadline(self.seconds)
                with self._resetting(episode, where):
                    reset = future_of(deadline.call(partial(episode.value.reset, **cells)))
                    resets.append((episode, deadline, reset, where))
            for episode, deadline, reset, where in resets:
                with self._resetting(episode, where):
                    episode.observation = deadline.result(reset)
                episode.observation = _checked_observation(episode.observation, where)
        except InputError:
            for _, deadline, reset, _ in resets:  # or a close could come before its reset has ended
                with suppress(*USER_EXCEPTIONS, TimedOut):
                    deadline.result(reset)
            raise
        return episodes

    def close(self, episodes: Sequence[Episode]) -> None:
        """One that fails to close must keep no other open, so it only gets a warning."""
        for episode in episodes:
            if episode in self._open:
                del self._open[episode]
                try:
                    if _is_close(episode.value, "close"):
                        deadline = Deadline(self.seconds)
                        deadline.result(future_of(deadline.call(episode.value.close)))
                except (*USER_EXCEPTIONS, TimedOut) as error:
                    logging.getLogger(__name__).warning(
                        f"The environment's close raised {summarise(error)}"
                    )

    def close_all(self) -> None:
        self.close(list(self._open))

    @contextmanager
    def _resetting(self, episode: Episode, where: str) -> Iterator[None]:
        try:
            with user_code(f"{where}: the environment's reset"):
                yield
        except TimedOut:
            episode.error = f"{where}: the environment's reset {self._too_late}"

    @property
    def _too_late(self) -> str:
        return f"did not return within environment_timeout ({self.seconds:g} s)"

    def _make(self, name: Any) -> Episode:
        try:
            with user_code(KEY):
                episode = Episode(value=Deadline(self.seconds).call(self._factories[name]))
        except TimedOut:
            raise InputError(f"{KEY} {self._too_late}") from None
        self._open[episode] = None
        if not callable(getattr(episode.value, "reset", None)):
            raise InputError(
                f"{KEY} made a {type(episode.value).__name__}, which has no reset method"
            )
        episode.toolbox = self._make_toolbox(_tools_of(episode.value))
        return episode


def with_observation(prompt: Any, observation: Any) -> Any:
    """Text is added to the prompt's end, as in TRL. Messages replace the prompt."""
    if observation is None:
        return prompt
    if not isinstance(observation, str):
        return observation
    if isinstance(prompt, str):
        return prompt + observation
    *earlier, last = prompt
    content = last.get("content") or ""
    content = content + observation if isinstance(content, str) else [*content, observation]
    return [*earlier, {**last, "content": content}]


def _checked_observation(value: Any, where: str) -> Any:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(isinstance(x, Mapping) for x in value):
        if all(map(is_message, value)):
            return copy.deepcopy(value)
        if all(part.get("type") == "text" for part in value):
            return "".join(part["text"] for part in value)
    raise InputError(
        f"{where}: the environment's reset must return text, a list of messages or None, and "
        f"returned {value!r:.100}"
    )


def _taken_by(reset: Callable[..., Any], cells: Mapping[str, Any]) -> dict[str, Any]:
    takes_all, named = components.takes_kwargs(reset), components.named_parameters(reset)
    return {name: cell for name, cell in cells.items() if takes_all or name in named}


def _tools_of(value: Any) -> list[Any]:
    names = [name for name, _ in inspect.getmembers(type(value), inspect.isfunction)]
    return [
        getattr(value, name)
        for name in names
        if not (name.startswith("_") or name in ("reset", "get_reward"))
        and not (_is_step(value, name) or _is_close(value, name))
    ]


def _is_step(value: Any, name: str) -> bool:
    """In a class written for TRL, a method ``step(action)`` is a tool like any other."""
    return name == "step" and _parameter_names(value, name)[:1] == ["turn"]


def _is_close(value: Any, name: str) -> bool:
    """Likewise, ``close(door)`` is a tool."""
    method = getattr(value, name, None)
    return name == "close" and callable(method) and not components.missing_arguments(method, [])


def _parameter_names(value: Any, name: str) -> list[str]:
    method = getattr(value, name, None)
    return list(components.named_parameters(method)) if callable(method) else []
