"""What answers each sample of a run: its tools, and an ``environment`` or an object of its own.

An ``environment_factory`` makes such objects, as in TRL. ``reset`` starts one, and ``close`` ends
it. ``step(turn)`` answers a turn, and ``get_reward`` scores the sample. Its other public methods
are tools. All but ``reset`` may be missing, and any may be async.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout.environments.frames import with_frames_as_images
from rollout.environments.toolbox import Answerer, Toolbox, schemas_of
from rollout.errors import (
    USER_EXCEPTIONS,
    InputError,
    log_fault,
    log_once,
    summarise,
    user_code,
    user_faults,
)
from rollout.models.call_formats import Schema
from rollout.models.chat import (
    as_messages,
    as_parts,
    is_message,
    is_part,
    plain_content,
    text_part,
    with_images_read,
)
from rollout.models.image_files import with_pixels
from rollout.models.parsing import TurnParser
from rollout.models.tokenizers import Tokenizer
from rollout.schema import Checked, option
from rollout.usercode import missing_arguments, named_parameters
from rollout.usercode.columns import ColumnFunction
from rollout.usercode.deadlines import TimedCall, TimedOut

KEY = "environment_factory"
CHOICE_COLUMN = "environment"  # with several factories, it names each row's
Cells = Mapping[str, Any]


@dataclass(kw_only=True)
class EpisodeOptions(Checked):
    """The limits on an agent, beside ``max_turns`` on its calls."""

    episode_tokens: int | None = option(
        None,
        at_least=1,
        help="The most tokens in all of an agent's answers. By default, 16 * max_generated_tokens.",
    )
    episode_timeout: float = option(
        1800,
        above=0,
        also=(math.inf,),
        help="Seconds that an agent may take, without those in which it waits for the policy.",
    )


@dataclass(eq=False, kw_only=True)
class Environment:
    """One sample's."""

    answer: Answerer | None = None
    value: Any = None  # the user's object with an environment_factory, or the agent's play
    observation: Any = None  # what its ``reset`` returned
    error: str | None = None  # if its ``reset`` failed


class Environments:
    """Starts each sample's environment, and closes it. With no keyword, a sample has one turn.

    Args:
        options: Those of ``generate``, for the limits on time and on a tool's result.
        function: ``function(turn, ...)``, which may also name ``prompt`` and any of the columns.
        agent: ``agent(episode, ...)``, which names them likewise. It owns the conversation.
        factories: One under the name ``None``, or several by the names that the dataset uses.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: Any,
        *,
        tools: Sequence[Any] = (),
        tool_parser: Callable[[str], Any] | None = None,
        function: Callable[..., Any] | None = None,
        factories: Mapping[Any, Callable[[], Any]] | None = None,
        agent: Callable[..., Any] | None = None,
        episode_options: EpisodeOptions | None = None,
    ) -> None:
        self.seconds, self._result_limit = options.reply_seconds, options.max_tool_result_chars
        self._tools, self.factories = tools, factories or {}
        self.function = function and ColumnFunction("the environment", function, ("turn", "prompt"))
        self.has_agent, self.episode_options = bool(agent), episode_options or EpisodeOptions()
        self.tool_parser = tool_parser
        self.parts_with_numbers: set[str] = set()  # in which the agent has returned one so far
        if agent is not None:
            self.function = ColumnFunction("the agent", agent, ("episode", "prompt"))
            if not tokenizer.has_chat_template:
                raise InputError("agent needs a tokenizer with a chat template, or chat_template")
        self._open: dict[Environment, None] = {}
        try:  # one object of each kind shows its methods
            self._kinds = {name: self._make(name).value for name in self.factories}
        finally:
            self.close_all()
        methods = {name: _tools_of(value) for name, value in self._kinds.items()} or {None: []}
        self._schemas = {name: schemas_of([*tools, *own]) for name, own in methods.items()}
        self.has_tools = any(map(callable, tools)) or any(methods.values())
        self.has_turns = bool(self.has_tools or self.function or factories)
        # It reads the policy's turns, for the tools on their threads and for the rewards.
        own_tokenizer = tokenizer.private_copy() if self.has_tools else tokenizer
        self.parser = TurnParser(own_tokenizer, reads_calls=self.has_tools, tool_parser=tool_parser)
        self._toolbox = Toolbox(tools, self.parser, self._result_limit)

    @property
    def rewarding_classes(self) -> list[type]:
        kinds = self._kinds.values()
        return list(dict.fromkeys(type(each) for each in kinds if hasattr(each, "get_reward")))

    @property
    def may_lack_prompts(self) -> bool:
        """Whether a row of the dataset needs no prompt."""
        takes_none = self.has_agent and self.function and "prompt" not in self.function.parameters
        return bool(self.factories or takes_none)

    @property
    def choice_columns(self) -> list[str]:
        """The column that chooses among the factories, if there are several."""
        return [] if None in self._schemas else [CHOICE_COLUMN]

    def schemas_for(self, columns: Cells, where: str) -> list[Schema]:
        """The tools that one row's chat template gets."""
        return self._schemas[self._name_for(columns, where)]

    def cells_read(self, columns: Cells, where: str) -> dict[str, Any]:
        """Those of a row's other cells that choose its environment, or that this gets."""
        if not self.factories:
            return self.function.taken_from(columns) if self.function else {}
        name = self._name_for(columns, where)
        cells = _reset_of(self._kinds[name]).taken_from(columns)
        return cells | dict.fromkeys(self.choice_columns, name)

    def answerer(self, prompt: Any, columns: Cells, value: Any = None) -> Answerer | None:
        """What answers the turns of a sample with this row, and perhaps with this object."""
        toolbox, otherwise = self._toolbox, None
        if self.function:
            otherwise = partial(_call, self.function, {**columns, "prompt": prompt})
        if _is_step(value, "step"):
            otherwise = value.step
        if methods := _tools_of(value):
            every = [*self._tools, *methods]
            toolbox = Toolbox(every, self.parser, self._result_limit, in_order=True)
        return toolbox.environment(otherwise)

    def call_agent(self, episode: Any, row: Cells) -> Any:
        assert self.function is not None
        return _call(self.function, row, episode)

    def start(self, rows: Sequence[tuple[Any, Cells, str]]) -> list[Environment]:
        """One for each prompt, with its other cells and its place in the dataset.

        Plain resets run in order, as they may draw random numbers. Async ones run together.
        """
        if not self.factories:
            return [Environment(answer=self.answerer(prompt, cells)) for prompt, cells, _ in rows]
        started, resets = [], list[tuple[Environment, TimedCall, str]]()
        try:
            for prompt, columns, where in rows:
                started.append(own := self._make(self._name_for(columns, where)))
                own.answer = self.answerer(prompt, columns, own.value)
                cells = {key: x for key, x in columns.items() if key not in self.choice_columns}
                cells = _arguments(_reset_of(own.value), cells | {"prompt": prompt})
                with self._resetting(own, where):
                    reset = TimedCall(partial(own.value.reset, **cells), self.seconds)
                    resets.append((own, reset, where))
            for own, reset, where in resets:
                with self._resetting(own, where):
                    own.observation = with_frames_as_images(reset.result())
                own.observation = _checked_observation(own.observation, where)
        except InputError:
            for _, reset, _ in resets:  # or a close could come before its reset has ended
                with suppress(*USER_EXCEPTIONS, TimedOut):
                    reset.result()
            raise
        return started

    def close(self, environments: Sequence[Environment]) -> None:
        """One that fails to close must keep no other open, so it only gets a warning."""
        for own in filter(self._open.__contains__, environments):
            del self._open[own]
            try:
                if _is_close(own.value, "close"):
                    TimedCall(own.value.close, self.seconds).result()
            except (*USER_EXCEPTIONS, TimedOut) as error:
                message = f"The environment's close raised {summarise(error)}"
                log_once(message, message, user_faults)

    def close_all(self) -> None:
        self.close(list(self._open))

    def _name_for(self, columns: Cells, where: str) -> Any:
        """Which of the factories a row of the dataset uses."""
        name = columns.get(CHOICE_COLUMN) if self.choice_columns else None
        if self.choice_columns and not (isinstance(name, str) and name in self.factories):
            raise InputError(
                f"{where}: the column {CHOICE_COLUMN!r} must name one of {KEY}'s "
                f"{', '.join(self.factories)}, and is {name!r:.80}"
            )
        return name

    @contextmanager
    def _resetting(self, environment: Environment, where: str) -> Iterator[None]:
        try:
            yield
        except TimedOut:
            environment.error = f"{where}: the environment's reset {self._too_late}"
        except USER_EXCEPTIONS as error:
            environment.error = f"{where}: the environment's reset raised {summarise(error)}"
            log_fault("The environment's reset raised, which leaves its sample out", error)

    @property
    def _too_late(self) -> str:
        return f"did not return within environment_timeout ({self.seconds:g} s)"

    def _make(self, name: Any) -> Environment:
        try:
            with user_code(KEY):
                own = Environment(value=TimedCall(self.factories[name], self.seconds).result())
        except TimedOut:
            raise InputError(f"{KEY} {self._too_late}") from None
        self._open[own] = None
        if not callable(getattr(own.value, "reset", None)):
            raise InputError(f"{KEY} made a {type(own.value).__name__}, which has no reset method")
        return own


def _arguments(function: ColumnFunction, row: Cells) -> dict[str, Any]:
    return with_pixels(copy.deepcopy(function.taken_from(row)))  # it may write to them


def _call(function: ColumnFunction, row: Cells, first: Any) -> Any:
    """``first`` is the turn, or an agent's episode."""
    if function.parameters[name := function.provided[0]].kind is inspect.Parameter.KEYWORD_ONLY:
        return function.function(**{name: first}, **_arguments(function, row))
    return function.function(first, **_arguments(function, row))


def with_observation(prompt: Any, observation: Any) -> Any:
    """Text or parts are added to the prompt's end, as in TRL. Messages replace the prompt."""
    if observation is None:
        return prompt
    if not isinstance(observation, str) and is_message(observation[0]):
        return observation
    if isinstance(prompt, str) and isinstance(observation, str):
        return prompt + observation
    *earlier, last = as_messages(prompt, "user")
    contents = last.get("content") or [], observation
    parts = [part for x in contents for part in ([x] if isinstance(x, str) else x)]
    return [*earlier, {**last, "content": plain_content(parts)}]


def _checked_observation(value: Any, where: str) -> Any:
    if value is None or isinstance(value, str):
        return value
    if parts := as_parts(value):
        value = [text_part(x) if isinstance(x, str) else x for x in parts]
    if isinstance(value, list) and value and all(isinstance(x, Mapping) for x in value):
        try:
            if all(map(is_message, value)):
                return copy.deepcopy(with_images_read(value))
            if all(map(is_part, value)):
                return plain_content(value)
        except InputError as error:
            error.prefix(f"{where}: the environment's reset returned parts, and ")
            raise
    raise InputError(
        f"{where}: the environment's reset must return text, parts, a list of messages or None, "
        f"and returned {value!r:.100}"
    )


def _reset_of(value: Any) -> ColumnFunction:
    return ColumnFunction("the environment's reset", value.reset)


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
    method = getattr(value, name, None)
    return name == "step" and callable(method) and list(named_parameters(method))[:1] == ["turn"]


def _is_close(value: Any, name: str) -> bool:
    """Likewise, ``close(door)`` is a tool."""
    method = getattr(value, name, None)
    return name == "close" and callable(method) and not missing_arguments(method, [])
