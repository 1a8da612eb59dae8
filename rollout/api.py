"""``Engine`` and ``generate``: the public ways to open a session and run it."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import fields
from typing import Any

from torch import nn

from rollout.engine.events import Event
from rollout.engine.options import EngineOptions, Options
from rollout.engine.prompts import Prompts
from rollout.engine.session import Session, Update
from rollout.errors import OptionError, user_faults
from rollout.result import RECORDS, Rollouts
from rollout.schema import accepts, from_arguments
from rollout.server.server import ServeOptions, Server


class Engine:
    """Generates from a model as it is at each call, and leaves it as it was found."""

    @accepts(EngineOptions)
    def __init__(self, model: nn.Module, *, tokenizer: Any = None, **options: Any) -> None:
        """Check the arguments, and refuse a model that cannot be run exactly.

        Args:
            model: A torchtune ``TransformerDecoder`` or a transformers causal LM, as the trainer
                holds it: compiled, in DDP, checkpointed, with adapters or in train mode. If FSDP2
                has sharded it, each call gathers its weights, so every rank must make the call.
            tokenizer: From either library, or for images a processor. Text prompts,
                ``stop_strings`` and ``texts`` need it. Ids that it cannot decode are never sampled.
        """
        self.model, self.tokenizer = model, tokenizer
        self.options = from_arguments(EngineOptions, options)
        self.session()  # so that a refusal comes now, and not in the first training step

    def session(self) -> Session:
        """A decode loop that rows can join and leave at any step. Use it in a ``with`` block."""
        return self._open(starts_later=True, is_open_ended=True)

    @accepts(ServeOptions)
    def serve(self, **options: Any) -> Server:
        """OpenAI's and Anthropic's chat APIs, on a loopback port. Use it in a ``with`` block.

        ``max_new_tokens`` caps each call, and ``max_turns`` the calls of an episode.

        Args:
        """
        session = self._open(starts_later=True, is_open_ended=True, keeps_histories=True)
        return Server(session, from_arguments(ServeOptions, options))

    @accepts(Options)
    def generate(self, prompts: Prompts, **options: Any) -> Rollouts:
        """Sample ``n`` completions of each prompt.

        Row ``i * n + j`` of the result is sample ``j`` of prompt ``i``.

        Args:
            prompts: A list of token-id lists, 1-D tensors, strings or chat message lists, or one
                ``[b, s]`` tensor.
        """
        return _generate(self._open(), prompts, options)

    def stream(
        self,
        prompts: Prompts,
        *,
        attention_mask: Any = None,
        progress: bool = False,
        **options: Any,
    ) -> Generator[Event, None, None]:
        """``generate``, as one event for each token as it is sampled. Rows are interleaved.

        An event has ``index`` (the row), ``token``, ``logprob``, ``text`` and ``finish_reason``.
        The arguments are checked now. Weights must not change until the stream ends or is dropped.
        """
        options |= {"attention_mask": attention_mask, "progress": progress}
        session = self._open(starts_later=True)
        checked = from_arguments(Options, options)
        records = [option for _, option in RECORDS.values() if option]
        for name in ("return_logits", "keep_sampling_mask", "keep_routing", *records):
            if getattr(checked, name):
                raise OptionError(name, "needs generate or a session, as events do not hold that")
        updates = session.stream(session.checker.check(prompts, checked), with_events=True)
        return _events_of(updates)

    def _open(self, **kinds: Any) -> Session:
        user_faults.clear()  # each call tells of its own
        return Session(self.model, self.tokenizer, self.options, **kinds)


@accepts(EngineOptions, and_others=True)
def generate(
    model: nn.Module, prompts: Prompts, *, tokenizer: Any = None, **options: Any
) -> Rollouts:
    """``Engine(model, ...).generate(prompts, ...)`` in one call.

    Args:
        options: Any argument of ``Engine.generate``.
    """
    engine_names = {field.name for field in fields(EngineOptions)} & options.keys()
    engine_options = EngineOptions(**{name: options.pop(name) for name in engine_names})
    user_faults.clear()
    return _generate(Session(model, tokenizer, engine_options), prompts, options)


def _generate(session: Session, prompts: Prompts, options: dict[str, Any]) -> Rollouts:
    with session:
        ids = session.add(prompts, **options)
        while session.unfinished:
            session.advance()
        return session.take(ids)


def _events_of(updates: Generator[Update, None, None]) -> Generator[Event, None, None]:
    with closing(updates):
        for update in updates:
            yield from update.events
