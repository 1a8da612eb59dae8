"""An episode at the server: its key, its limits, and the calls whose answers it has received."""

import hashlib
import math
import secrets
import time
from array import array
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple

from rollout.engine.snapshot import Snapshot
from rollout.models.chat import Message, with_arguments_as
from rollout.models.images import images_in
from rollout.models.tokenizers import common_prefix_length
from rollout.server.call import Answer, Call, Json, Refusal
from rollout.server.dispatcher import Dispatcher, Job, Progress
from rollout.server.exchange import Exchange, Prompter
from rollout.server.rows import joined_rows


class Limits(NamedTuple):
    tokens_per_call: int
    calls: float
    tokens: float


@dataclass(eq=False)
class Sent:
    """A call, however often its client tries it."""

    fingerprint: int
    prompt: list[int]
    seed: int
    messages: list[Message]
    n: int
    job: Job | None = None  # of its latest try, while that runs
    answers: Sequence[Answer] = ()  # once its client has received them


class Record(NamedTuple):
    """What is left of an episode."""

    rows: list[Snapshot]  # in the order of their first calls
    last_row: int  # the one that has the last call
    received: list[Sent]  # the calls that have answers
    has_called: bool
    is_cut_off: bool  # whether its last request was refused for a limit


class ServedEpisode:
    """One attempt at one task. A client needs its ``base_url`` and ``api_key``, or its ``env``."""

    def __init__(
        self,
        url: str,
        prompter: Prompter,
        dispatcher: Dispatcher,
        limits: Limits,
        seed: int | None,
        template_kwargs: Json,
    ) -> None:
        """With no ``seed``, it keeps nothing, and each call decides how it is sampled."""
        self.base_url, self.api_key = f"{url}/v1", f"sk-{secrets.token_hex(24)}"
        self._prompter, self._dispatcher, self._limits = prompter, dispatcher, limits
        self._seed, self._template_kwargs = seed, template_kwargs
        self._lock, self._sent, self._jobs = Lock(), list[Sent](), set[Job]()
        self._refusal: Refusal | None = None  # of all its calls, from some time on
        self._is_cut_off = False
        self.idle_since = time.monotonic()  # infinite while it has a call open

    def __repr__(self) -> str:
        return f"ServedEpisode({self.base_url})"  # with no key, which could reach a log

    @property
    def env(self) -> dict[str, str]:
        """The variables that point OpenAI's and Anthropic's clients here, for a subprocess."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
        }

    def begin(
        self,
        call: Call,
        report: Callable[[Progress | Refusal], object],
        streams: bool,
        is_retry: bool,
    ) -> tuple[Exchange, Job]:
        """Start a call, which ``close`` must follow. A retry takes the place of its earlier try."""
        with self._lock:
            self._require_open()
            try:
                exchange, sent = self._accept(call, is_retry)
            except Refusal as refusal:
                self._is_cut_off = refusal.code == "context_length_exceeded"
                raise
            job = sent.job = Job(exchange.request, report, 1 if streams else math.inf)
            self._jobs.add(job)
            self._is_cut_off, self.idle_since = False, math.inf
            self._dispatcher.submit(job)
        return exchange, job

    def receive(self, job: Job, answers: Sequence[Answer]) -> None:
        """Keep the answers, which are about to reach a client that still listens."""
        with self._lock:
            self._require_open()
            for sent in (x for x in self._sent if x.job is job):
                sent.answers = answers
                self._share_routing(sent)

    def close(self, job: Job) -> None:
        with self._lock:
            self._jobs.discard(job)
            self.idle_since = math.inf if self._jobs else time.monotonic()
            self._dispatcher.cancel(job)
            for sent in (x for x in self._sent if x.job is job):
                sent.job = None

    def refuse(self, refusal: Refusal) -> None:
        """Its open calls, and any later ones."""
        with self._lock:
            self._refusal = refusal
            for job in self._jobs:
                self._dispatcher.cancel(job)
                job.report(refusal)

    def end(self) -> Record:
        """It gives up all that it holds."""
        self.refuse(Refusal(401, "invalid_api_key", "The episode has ended."))
        every, self._sent = self._sent, []
        received = [sent for sent in every if sent.answers]
        calls = [(sent.prompt, answer.row) for sent in received for answer in sent.answers]
        rows, last_row = joined_rows(calls, self._prompter.form, self._prompter.decode)
        unanswered = [sent.prompt for sent in every if not sent.answers]
        for tokens in (*unanswered, *(row.prompt + row.completion for row in rows)):
            self._dispatcher.forget(tokens)
        return Record(rows, last_row, received, bool(every), self._is_cut_off)

    def _require_open(self) -> None:
        if self._refusal is not None:
            raise copy(self._refusal)  # each has a traceback of its own

    def _accept(self, call: Call, is_retry: bool) -> tuple[Exchange, Sent]:
        fingerprint, prompter = hash(repr(call)), self._prompter
        tries = [x for x in self._sent if x.fingerprint == fingerprint and is_retry]
        lost = [x for x in tries if not (x.job or x.answers)]
        if sent := next(reversed(lost or tries), None):
            sent.answers = ()
        limit = self._tokens_left(call, [x for x in self._sent if x is not sent])
        settings = prompter.settings(call, self._template_kwargs)
        turns = [x for each in self._sent for answer in each.answers for x in answer.written]
        prompt = prompter.prompt(call, settings, turns)
        own: dict[str, Any] = {"max_new_tokens": min(limit, call.max_tokens or limit)}
        if self._seed is None:
            seed = call.sampling.get("seed", secrets.randbits(63))
            own |= {name: x for name, x in call.sampling.items() if name != "seed"}
        else:
            count = sum(x.prompt == prompt.ids for x in self._sent)
            named = f"{self._seed} {count} ".encode() + array("i", prompt.ids).tobytes()
            named += "".join(image.file.digest for image in images_in(prompt.ids)).encode()
            seed = sent.seed if sent else int.from_bytes(hashlib.blake2b(named).digest()[:8])
        request = prompter.request(call, settings, prompt, seed=[seed], **own)
        if sent is None:
            messages = [with_arguments_as(dict, x) for x in call.messages]
            before = self._sent[-1].messages if self._sent else []
            kept = common_prefix_length(before, messages)  # so that a long history is held once
            sent = Sent(fingerprint, prompt.ids, seed, before[:kept] + messages[kept:], call.n)
            self._sent += [] if self._seed is None else [sent]
        sent.prompt = prompt.ids
        return Exchange(prompter, call, prompt, request), sent

    def _tokens_left(self, call: Call, others: Sequence[Sent]) -> int:
        """For each of the call's answers."""
        limits, sampled = self._limits, sum(x.tokens for each in others for x in each.answers)
        if sum(each.n for each in others) + call.n > limits.calls:
            reached = f"{limits.calls} calls"
        elif limits.tokens - sampled < call.n:
            reached = f"{limits.tokens} tokens"
        else:
            return int(min(limits.tokens_per_call, (limits.tokens - sampled) / call.n))
        # Agents stop trying when they read the first words, as the context is full.
        spent = f"This model's maximum context length is spent, as an episode may take {reached}."
        raise Refusal(400, "context_length_exceeded", f"prompt is too long. {spent}")

    def _share_routing(self, sent: Sent) -> None:
        """Each row has the routing of its whole history, of which one copy is enough."""
        if (routing := sent.answers[0].row.routing) is None:
            return
        for other in (x for x in self._sent if x is not sent):
            for answer in other.answers:
                tokens = other.prompt + answer.row.completion
                if sent.prompt[: len(tokens)] == tokens:
                    answer.row.routing = routing[: len(tokens) - 1]
