"""What a run asks of the policy on one dataset, and which of its rows are held out."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from rollout.data.dataset import check_source
from rollout.data.examples import Example, locating_errors, spell_columns_as
from rollout.engine.checker import RequestChecker
from rollout.engine.options import Options
from rollout.engine.request import Request
from rollout.environments.pending import Turn
from rollout.environments.per_sample import Environments
from rollout.errors import InputError
from rollout.evaluation import PassOptions
from rollout.models.chat import as_messages, without_nulls
from rollout.schema import option
from rollout.usercode import without_partial


@dataclass(frozen=True)
class Task:
    examples: list[Example]
    sampling: Options
    environments: Environments
    key: str = ""  # such as datasets.math or eval.datasets.aime. A run's one dataset has none
    weight: float = 1  # in a mix
    passing: PassOptions = field(default_factory=PassOptions)  # in an evaluation
    left_out: list[int] = field(default_factory=list)  # the examples that are also held out
    # These two are known once it is encoded.
    largest_row: int = 0  # in cached tokens
    stop_tokens: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def agent_name(self) -> str:
        """That of its agent's function or class, if it has an agent."""
        if not (self.environments.has_agent and self.environments.function):
            return ""
        agent = without_partial(self.environments.function.function)
        return getattr(agent, "__qualname__", type(agent).__qualname__)

    @property
    def longest_row(self) -> int:
        """In tokens, once it is encoded."""
        return max(len(x.tokens) for x in self.examples) + cast(int, self.sampling.max_new_tokens)

    def to_train_on(self) -> list[Example]:
        left_out = set(self.left_out)
        return [example for index, example in enumerate(self.examples) if index not in left_out]

    def request(
        self, checker: RequestChecker, examples: Sequence[Example], **changes: Any
    ) -> Request:
        """For a session to sample these examples, with any ``changes`` to the options."""

        def answer(turn: Turn) -> Any:
            row = examples[turn.prompt_index]
            answerer = self.environments.answerer(row.prompt, row.columns)
            return answerer and answerer(turn)

        has_turns = self.environments.has_turns and not self.environments.has_agent
        negatives = [example.negative for example in examples]
        has_negatives = any(negative is not None for negative in negatives)
        has_text = has_turns or has_negatives or not all(x.tokens for x in examples)
        own: dict[str, Any] = {
            "environment": answer if has_turns else None,
            "negative_prompts": negatives if has_negatives else None,
            "chat_template_kwargs": [x.template_kwargs for x in examples]
            if has_text and not self.environments.has_agent
            else None,
        }
        with locating_errors(examples):
            prompts = [example.tokens or example.input for example in examples]
            request = checker.check(prompts, replace(self.sampling, **own | changes))
        return replace(
            request, chats=[x.input if has_turns and x.is_chat else [] for x in examples]
        )

    def encoded(self, checker: RequestChecker, prompts: int, advice: str) -> "Task":
        """With each prompt's tokens, if the memory can take the samples of so many ``prompts``."""
        request = self.request(checker, self.examples)
        checker.require_result_fits(request, prompts * self.sampling.n, [advice])
        pairs = zip(self.examples, request.prompts, strict=True)
        return replace(
            self,
            examples=[replace(example, tokens=list(ids)) for example, ids in pairs],
            largest_row=request.largest_row(),
            stop_tokens=sorted(request.settings.sampling.stop_tokens),
        )


@dataclass(kw_only=True)
class EvalOptions(PassOptions):
    """The section ``eval``."""

    holdout: float = option(
        0,
        at_least=0,
        help="How many of the dataset's last prompts to hold out. A value below 1 is a fraction.",
    )
    source: Any = option(
        None, check=check_source, help="Read the held-out prompts from this source instead."
    )
    split: str | None = option(None, help="Read them from this split instead.")
    datasets: Any = option(
        None, help="Sets by name, each with the keys of dataset, and its own rewards and sampling."
    )
    limit: int | None = option(None, at_least=1, help="The most prompts of a set to evaluate on.")
    on_training_prompts: bool = option(
        False, help="Also train on those prompts of the dataset that are evaluated on."
    )
    every_n_steps: int | None = option(
        None, at_least=1, help="Steps between evaluations, beside those at the start and the end."
    )
    n: int = option(1, at_least=1, help="Samples per prompt.")
    temperature: float | None = option(
        None, at_least=0, help="0 is greedy. By default, that of training."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.holdout > 1 and self.holdout % 1:
            raise InputError("eval.holdout must be a whole number, or a fraction below 1")
        if self.temperature == 0 and self.n > 1:
            raise InputError("eval.temperature is 0, so all of the eval.n samples would be alike")
        self.require_enough_samples(self.n)


def split(
    read: Callable[..., list[Example]], options: EvalOptions
) -> tuple[list[Example], list[Example]]:
    """The rows to train on, and those to evaluate on. ``read`` takes any other source or split."""
    if changes := {key: x for key in ("source", "split") if (x := getattr(options, key))}:
        held_out = read(**changes)[: options.limit]
        return read(), held_out
    rows, count = read(), int(options.holdout)
    if options.holdout < 1:
        count = min(int(options.holdout * len(rows)), options.limit or len(rows))
    if count >= len(rows):
        raise InputError(f"eval.holdout leaves none of the {len(rows)} prompts to train on")
    return rows[: len(rows) - count], rows[len(rows) - count :][: options.limit]


def rows_also_held_out(part: Task, evaluations: Sequence[Task]) -> list[int]:
    """The part's rows that give the policy and its environment all that a held-out one does."""

    def seen(task: Task) -> Iterator[str]:
        if (function := task.environments.function) is not None:
            spell_columns_as(task.examples, function.paths())
        for row in task.examples:
            cells = without_nulls(task.environments.cells_read(row.columns, row.where))
            yield json.dumps(_sorted((_unframed(row), row.template_kwargs, cells)), default=repr)

    evaluated = {row for task in evaluations for row in seen(task)}
    return [index for index, row in enumerate(seen(part)) if row in evaluated] if evaluated else []


def _unframed(row: Example) -> Any:
    """Its input, whatever ``dataset.chat`` and ``dataset.system_prompt`` have made of it."""
    if not (row.is_chat or isinstance(row.input, str)):
        return row.input
    own = as_messages(row.prompt, "user")
    return as_messages(row.input, "user")[-len(own) :]


def _sorted(value: Any) -> Any:
    """Two files may have their keys in another order."""
    if isinstance(value, dict):
        return {str(key): _sorted(value[key]) for key in sorted(value, key=str)}
    return list(map(_sorted, value)) if isinstance(value, list | tuple) else value
