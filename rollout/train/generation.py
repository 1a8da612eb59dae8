"""Generation for a batch of training examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.engine.api import Engine
from rollout.engine.options import Options
from rollout.environments.building import Environment
from rollout.environments.transcript import Conversation, Transcript
from rollout.result import Rollouts
from rollout.train.data import Example


@dataclass(frozen=True)
class Generated:
    out: Rollouts
    conversations: Sequence[Conversation] = ()  # one per row, with an environment


@dataclass(frozen=True, kw_only=True)
class BatchGenerator:
    engine: Engine
    options: Options
    negative_prompt: Any  # for guidance: one that serves every prompt, or None
    environment: Environment | None
    decode: Callable[[list[int]], str]

    def __call__(
        self, examples: Sequence[Example], seeds: list[int], *, n: int, temperature: float
    ) -> Generated:
        """Sample ``n`` completions of each example, with one seed per example."""
        options = vars(self.options) | {"n": n, "temperature": temperature, "seed": seeds}
        options["chat_template_kwargs"] = None
        if self.environment is not None or self.negative_prompt is not None:
            # The prompts are encoded already, and these two are not.
            options["chat_template_kwargs"] = [example.template_kwargs for example in examples]
        if self.negative_prompt is not None:
            options["negative_prompts"] = [self.negative_prompt] * len(examples)
        tokens = [example.tokens for example in examples]
        if self.environment is None:
            return Generated(self.engine.generate(tokens, **options))
        prompts, columns = [x.prompt for x in examples], [x.columns for x in examples]
        transcript = options["environment"] = Transcript(
            self.environment.for_rows(prompts, columns)
        )
        out = self.engine.generate(tokens, **options)
        return Generated(out, transcript.conversations(out, self.decode))
