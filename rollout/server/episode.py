"""An episode at the server: its key, its limits, and the calls whose answers it has received."""

import hashlib
import math
import secrets
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any, NamedTuple

from rollout.engine.snapshot import Snapshot
from rollout.models.chat import Message, with_arguments_as
from rollout.models.history import Written
from rollout.models.images import images_in
from rollout.models.tokenizers import common_prefix_length
from rollout.server.call import Answer, Call, Json, Refusal
from rollout.server.dispatcher import Dispatcher, Job, Progress
from rollout.server.exchange import Exchange, Prompter
from rollout.server.rows import joined_rows


class Limits(NamedTuple):
    tokens_per_call: int
    calls: float = math.inf
    tokens: float = math.inf


@dataclass(eq=False)
class _Sent:
    """A call, however often its client tries it."""

    fingerprint: int
    prompt: list[int]
    seed: int
    messages: list[Message]
    n: int
    job: Job | None = None  # of its latest try, while that runs
    # The rest is filled once an answer has been received. The rows lack their prompt.
    rows: list[Snapshot] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    written: list[Written] = field(default_factory=list)
    final_answer: str = ""


class Record(NamedTuple):
    """What is left of an episode."""

    rows: list[Snapshot]  # in the order of their first calls
    last_row: int  # the one that has the last call
    calls: list[Json] | None  # for people to read. ``None`` if it never made one
    messages: list[Message]  # those of the last call that the first lacks, and its answer
    final_answer: str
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
        self._lock, self._sent, self._jobs = Lock(), list[_Sent](), set[Job]()
        self._refusal: Refusal | None = None  # of all its calls, from some time on
        self._is_cut_off = False
        self._idle_before, self._idle_since = 0.0, dispatcher.seconds()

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

    def idle_seconds(self) -> float:
        """How long it has had no call open while the server ran."""
        with self._lock:
            since = self._dispatcher.seconds() if self._jobs else self._idle_since
            return self._idle_before + max(self._dispatcher.seconds() - since, 0)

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
            if not self._jobs:
                self._idle_before += self._dispatcher.seconds() - self._idle_since
            self._jobs.add(job)
            self._is_cut_off = False
            self._dispatcher.submit(job)
        return exchange, job

    def receive(self, exchange: Exchange, job: Job, rows: Sequence[Snapshot]) -> None:
        """Keep the rows, whose answers are about to reach a client that still listens."""
        with self._lock:
            self._require_open()
            for sent in (x for x in self._sent if x.job is job):
                sent.rows = [replace(row, prompt=[]) for row in rows]
                sent.answers, sent.written = exchange.answers, exchange.written
                sent.final_answer = exchange.final_answer
                self._share_routing(sent)

    def close(self, job: Job) -> None:
        with self._lock:
            self._jobs.discard(job)
            self._idle_since = self._dispatcher.seconds()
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
        received = [sent for sent in every if sent.rows]
        calls = [(sent.prompt, row) for sent in received for row in sent.rows]
        rows, last_row = joined_rows(calls, self._prompter.form, self._prompter.decode)
        unanswered = [sent.prompt for sent in every if not sent.rows]
        for tokens in (*unanswered, *(row.prompt + row.completion for row in rows)):
            self._dispatcher.forget(tokens)
        if not received:
            return Record([], 0, [] if every else None, [], "", self._is_cut_off)
        first, last = received[0], received[-1]
        messages = last.messages[common_prefix_length(first.messages, last.messages) :]
        messages.append(last.answers[-1].message)
        return Record(
            rows, last_row, _shown(received), messages, last.final_answer, self._is_cut_off
        )

    def _require_open(self) -> None:
        if self._refusal is not None:
            raise Refusal(self._refusal.status, self._refusal.code, str(self._refusal))

    def _accept(self, call: Call, is_retry: bool) -> tuple[Exchange, _Sent]:
        fingerprint, prompter = hash(repr(call)), self._prompter
        tries = [x for x in self._sent if x.fingerprint == fingerprint and is_retry]
        lost = [x for x in tries if not (x.job or x.rows)]
        if sent := next(reversed(lost or tries), None):
            sent.rows, sent.answers, sent.written = [], [], []
        limit = self._tokens_left(call, [x for x in self._sent if x is not sent])
        settings = prompter.settings(call, self._template_kwargs)
        prompt = prompter.prompt(call, settings, [x for each in self._sent for x in each.written])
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
            sent = _Sent(fingerprint, prompt.ids, seed, before[:kept] + messages[kept:], call.n)
            self._sent += [] if self._seed is None else [sent]
        sent.prompt = prompt.ids
        return Exchange(prompter, call, prompt, request), sent

    def _tokens_left(self, call: Call, others: Sequence[_Sent]) -> int:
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

    def _share_routing(self, sent: _Sent) -> None:
        """Each row has the routing of its whole history, of which one copy is enough."""
        if (routing := sent.rows[0].routing) is not None:
            for other in self._sent:
                for row in other.rows if other is not sent else ():
                    tokens = other.prompt + row.completion
                    if sent.prompt[: len(tokens)] == tokens:
                        row.routing = routing[: len(tokens) - 1]


def _shown(received: Sequence[_Sent]) -> list[Json]:
    """Each call, with the messages that it adds to those of the call before and its answer."""
    calls, before = [], list[Message]()
    for sent in received:
        for answer in sent.answers:
            kept = common_prefix_length(before, sent.messages)
            told = {
                "kept_messages": kept,
                "messages": sent.messages[kept:],
                "answer": answer.message,
            }
            calls.append(told | {"tokens": answer.tokens, "finish_reason": answer.ending})
            before = [*sent.messages, answer.message]
    return calls
