"""From a config's environments and tools to the callable that the engine takes."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from rollout import components
from rollout.components import COMPONENT, Node
from rollout.components.columns import ColumnFunction
from rollout.environments.calling import Turn
from rollout.environments.life_cycle import Factories
from rollout.environments.toolbox import Toolbox, schemas_of
from rollout.errors import InputError, InputTypeError
from rollout.models.parsing import TurnParser
from rollout.models.tokenizers import Tokenizer

_KEY = "environment"


class Environment(ColumnFunction):
    """``function(turn, ...)``, which may also name ``prompt`` and any of the dataset's columns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__("the environment", function, provided=("turn", "prompt"))

    def wanted(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in row.items() if self.takes_all or name in self.parameters}

    def reply(self, turn: Turn, prompt: Any, columns: Mapping[str, Any]) -> Any:
        wanted = copy.deepcopy(self.wanted({**columns, "prompt": prompt}))  # it may write to them
        if self.parameters["turn"].kind is inspect.Parameter.KEYWORD_ONLY:
            return self.function(turn=turn, **wanted)
        return self.function(turn, **wanted)


@dataclass(frozen=True)
class Interaction:
    """All that answers the policy in a run: its environment, its tools, or their factories."""

    parser: TurnParser  # it reads the policy's turns, for the tools and for the rewards
    environment: Environment | None = None
    toolbox: Toolbox | None = None
    factories: Factories | None = None
    schemas: Sequence[dict[str, Any]] = ()  # of the key ``tools``

    @property
    def has_turns(self) -> bool:
        return bool(self.environment or self.toolbox or self.factories)

    @property
    def has_tools(self) -> bool:
        return bool(self.toolbox or (self.factories and any(self.factories.schemas.values())))

    def schemas_for(self, columns: Mapping[str, Any], where: str) -> Sequence[dict[str, Any]]:
        """The tools that one row's chat template gets."""
        if self.factories is None:
            return self.schemas
        return self.factories.schemas[self.factories.name_for(columns, where)] or self.schemas

    def cells_read(self, columns: Mapping[str, Any], where: str) -> dict[str, Any]:
        """Those of a row's other cells that its environment gets."""
        if self.factories is not None:
            return self.factories.cells_read(columns, where)
        return self.environment.wanted(columns) if self.environment else {}

    def reply(self, turn: Turn, prompt: Any, columns: Mapping[str, Any]) -> Any:
        """The answer to a turn of a sample that has no object of its own."""
        otherwise = None
        if self.environment is not None:
            otherwise = partial(self.environment.reply, prompt=prompt, columns=columns)
        if self.toolbox is not None:
            return self.toolbox.environment(otherwise)(turn)
        return otherwise(turn) if otherwise else None

    def for_rows(
        self, prompts: Sequence[Any], columns: Sequence[Mapping[str, Any]]
    ) -> Callable[[Turn], Any] | None:
        """The engine's ``environment``, for a call on these rows of the dataset."""
        if not self.has_turns:
            return None
        return lambda turn: self.reply(turn, prompts[turn.prompt_index], columns[turn.prompt_index])


def build_interaction(
    environment: Node | None,
    tools: Sequence[Any],
    factories: Mapping[Any, Callable[[], Any]],
    tokenizer: Tokenizer,
    tool_parser: Callable[[str], Any] | None,
    result_limit: int,
    seconds: float,
) -> Interaction:
    @cache
    def parser_of_calls() -> TurnParser:
        private_tokenizer = tokenizer.private_copy()  # the environments' threads use it
        return TurnParser(private_tokenizer, reads_calls=True, tool_parser=tool_parser)

    def make_toolbox(methods: list[Any]) -> Toolbox | None:
        every = [*tools, *methods]
        if not any(map(callable, every)):
            return None
        return Toolbox(every, parser_of_calls(), result_limit, in_order=bool(methods))

    interaction = Interaction(
        parser=TurnParser(tokenizer),
        environment=_build_environment(environment),
        toolbox=make_toolbox([]),
        factories=Factories(factories, make_toolbox, seconds) if factories else None,
        schemas=schemas_of(tools),
    )
    has_functions = parser_of_calls.cache_info().currsize
    return replace(interaction, parser=parser_of_calls()) if has_functions else interaction


def check_environment(node: Node) -> None:
    component = components.resolve(_KEY, node)
    if _is_environment(component):
        if "turn" in node:
            raise InputError(f"{_KEY}.turn is what the policy wrote, and no config key")
        # The dataset may hold any of its arguments, and **columns would swallow a mistyped key.
        supplied = list(components.named_parameters(component))
        components.check(_KEY, node, supplied=supplied, named_only=True)
        return
    missing = components.missing_arguments(component, given=list(node))
    components.check(_KEY, node, supplied=missing)
    if missing:
        raise InputError(
            f"config key {_KEY}.{missing[0]} is missing, and {node[COMPONENT]} needs it. An "
            "environment's first argument is named turn."
        )


def _build_environment(node: Node | None) -> Environment | None:
    """The component is the environment itself, or a class or function that builds one."""
    if node is None:
        return None
    component = components.resolve(_KEY, node)
    if _is_environment(component):
        return Environment(partial(component, **components.arguments(node)))
    built = components.build(_KEY, node)
    if not (callable(built) and _is_environment(built)):
        raise InputTypeError(
            f"{_KEY}: {node[COMPONENT]} has no first argument named turn, and does not return a "
            "callable that has"
        )
    return Environment(built)


def _is_environment(component: Callable[..., Any]) -> bool:
    first_argument = next(iter(components.named_parameters(component)), None)
    return first_argument == "turn" and not inspect.isclass(component)
