"""What a run asks of the policy: its prompts, how they are sampled, and what answers its turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollout.data.examples import Example, locating_errors
from rollout.engine.checker import RequestChecker
from rollout.engine.options import Options
from rollout.engine.request import Request
from rollout.environments.pending import Turn
from rollout.environments.per_sample import Environments


@dataclass(frozen=True)
class Task:
    examples: list[Example]
    sampling: Options
    environments: Environments
    held_out: list[Example] = field(default_factory=list)
    left_out: list[int] = field(default_factory=list)  # the examples that are also held out
    # These two are known once it is encoded.
    largest_row: int = 0  # in cached tokens
    stop_tokens: list[int] = field(default_factory=list)

    def request(
        self, checker: RequestChecker, examples: Sequence[Example], **changes: Any
    ) -> Request:
        """For a session to sample these examples, with any ``changes`` to the options."""

        def answer(turn: Turn) -> Any:
            row = examples[turn.prompt_index]
            answerer = self.environments.answerer(row.prompt, row.columns)
            return answerer and answerer(turn)

        has_turns, negatives = self.environments.has_turns, [x.negative for x in examples]
        has_negatives = any(negative is not None for negative in negatives)
        has_text = has_turns or has_negatives or not all(x.tokens for x in examples)
        own: dict[str, Any] = {
            "environment": answer if has_turns else None,
            "negative_prompts": negatives if has_negatives else None,
            "chat_template_kwargs": [x.template_kwargs for x in examples] if has_text else None,
        }
        with locating_errors(examples):
            prompts = [example.tokens or example.input for example in examples]
            return checker.check(prompts, replace(self.sampling, **own | changes))

    def encoded(self, checker: RequestChecker, step_rows: int = 0, eval_rows: int = 0) -> "Task":
        """With each prompt's tokens, if the model and the memory can take so many of their rows."""
        parts, requests = [], []
        for examples, rows, advice in (
            (self.examples, step_rows, "Lower batch_size, n or max_generated_tokens."),
            (self.held_out, eval_rows, "Lower eval.limit or eval.n."),
        ):
            requests.append(request := self.request(checker, examples))
            checker.require_result_fits(request, rows, [advice])
            pairs = zip(examples, request.prompts, strict=True)
            parts.append([replace(example, tokens=ids.tolist()) for example, ids in pairs])
        return replace(
            self,
            examples=parts[0],
            held_out=parts[1],
            largest_row=max(request.largest_row() for request in requests),
            stop_tokens=sorted(
                {x for each in requests for x in each.settings.sampling.stop_tokens}
            ),
        )
