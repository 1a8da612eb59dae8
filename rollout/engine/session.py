"""``Session``: the decode loop, as its user sees it. It knows rows by their ids."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from torch import nn

from rollout.engine.collect import collect, require_collectable
from rollout.engine.core import EngineCore
from rollout.engine.events import Event, EventMaker
from rollout.engine.loop import timed
from rollout.engine.options import EngineOptions, Options
from rollout.engine.progress import ProgressBar
from rollout.engine.prompts import Prompts
from rollout.engine.request import Request
from rollout.engine.row import Row
from rollout.engine.weight_watch import WeightWatch
from rollout.errors import OptionError
from rollout.kernels.grad_mode import keeping_grad_mode
from rollout.models.tokenizers import wrap_tokenizer
from rollout.result import Rollouts, Stats, stats_since
from rollout.schema import checked, from_arguments


class Session:
    """A running batch that rows join and leave at any step. ``Engine.session`` makes one.

    Example::

        with engine.session() as session:
            ids = session.add(prompts, max_new_tokens=64, n=4)
            while session.unfinished:
                events = session.step()
            out = session.take(ids)

    The weights may change only inside ``paused``. With FSDP2, entering the ``with`` block and
    leaving ``paused`` gather them, so every rank must do both.
    """

    @keeping_grad_mode
    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        options: EngineOptions,
        *,
        starts_later: bool = False,
        is_open_ended: bool = False,
    ) -> None:
        """Check the model against the options. Nothing is allocated yet.

        Args:
            starts_later: Whether the caller may change the model before the first step.
            is_open_ended: Whether more requests may follow the first, with sizes not yet known.
        """
        self._stats, self._stats_taken = Stats(), Stats()
        with timed(self._stats):
            wrapped = None if tokenizer is None else wrap_tokenizer(tokenizer)
            core = EngineCore(model, wrapped, options)
            self._model, self._checker = core.model, core.checker
            self._loop = core.single_loop(self._stats)
        # The caller's code runs between the steps of such a session, and may change the weights.
        self._watched_model = model if starts_later else None
        self._watch: WeightWatch | None = None
        if starts_later:
            self._model.mark_stale()
        if is_open_ended:
            self._loop.expect_anything()
        self._events, self._progress = EventMaker(), ProgressBar(self._stats)
        self._rows: dict[int, Row] = {}  # by id, until they are taken
        self._row_count = self._prompt_count = 0
        self._last_request: Request | None = None
        self._is_paused = self._is_stepping = False
        self._end_reason: str | None = None

    def __enter__(self) -> Self:
        self._require_running("with")
        self._load()
        return self

    def __exit__(self, *_: object) -> None:
        self._end("its with block has ended")

    @property
    def unfinished(self) -> int:
        """The number of rows that wait or run."""
        return self._loop.unfinished

    def add(self, prompts: Prompts, **options: Any) -> list[int]:
        """Check the arguments of ``Engine.generate``, queue their rows, and return the rows' ids.

        A row gets the tokens that the same ``generate`` call would give it. Ids count from 0 over
        the whole session, and are the ``index`` of events.
        """
        self._require_open("add")
        with timed(self._stats):
            request = self._checker.check(prompts, from_arguments(Options, options))
            self._checker.require_result_fits(request, len(request))
            rows = list(request.rows(self._row_count, self._prompt_count))
            self._loop.add_rows(request, rows)
            self._note_added(request)
            self._rows.update((row.id, row) for row in rows)
        return [row.id for row in rows]

    def step(self) -> list[Event]:
        """Run one forward, and return an event for each token that it sampled, which may be none.

        If all unfinished rows wait for an environment, it waits briefly for a reply instead.
        """
        return list(self._events.events(self._advance()))

    def abort(self, ids: Sequence[int]) -> None:
        """End these rows with the reason ``"abort"``, keep their tokens, and free their cache.

        A row that has finished stays as it is. An aborted row gets no further event. It also works
        once the session is over, so that ``take`` can return the rows that were unfinished.
        """
        self._require_between_steps("abort")
        rows = [self._rows[each] for each in set(self._known_ids(ids)) if each in self._rows]
        rows = [row for row in rows if not row.finish_reason]
        self._loop.abort(rows)
        self._events.forget(rows)
        self._count_in_progress(rows)

    @keeping_grad_mode
    def take(self, ids: Sequence[int] | None = None) -> Rollouts:
        """Remove these finished rows, or all that have finished, and return them in that order.

        ``prompt_index`` counts the session's prompts, and ``stats`` has the work done since the
        last ``take``. If it raises, no row is removed.
        """
        self._require_between_steps("take")
        if ids is None:
            rows = [row for row in self._rows.values() if row.finish_reason]
        else:
            rows = self._finished_rows(self._known_ids(ids))
        require_collectable(rows)
        # Even an empty result has a temperature and a pad id.
        fallback = None if self._last_request is None else self._last_request.settings
        with timed(self._stats):
            out = collect(rows, fallback, self._model.policy)
        out.stats = stats_since(self._stats_taken, self._stats)
        self._stats_taken = replace(self._stats)
        for row in rows:
            del self._rows[row.id]
        return out

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Free the cache, graphs and weight copies for a block in which the weights may change.

        Afterwards, unfinished rows are computed again under the new weights, and go on. The tokens
        and logprobs that they already have stay.
        """
        self._require_running("paused")
        self._loop.pause()
        self._is_paused, self._watch = True, None
        try:
            yield
        except BaseException:
            # Going on would need a collective, which ranks whose pause did not fail may not join.
            if self._model.policy.sharding.is_sharded:
                self._end("a pause has failed while the weights were sharded")
            raise
        finally:
            self._is_paused = False
        if self._end_reason is None:
            self._load()

    @keeping_grad_mode
    def _load(self) -> None:
        with timed(self._stats):
            self._model.load()
            if self._watch is None and self._watched_model is not None:
                self._watch = WeightWatch(self._watched_model)

    def _note_added(self, request: Request) -> None:
        self._row_count += len(request)
        self._prompt_count += len(request.prompts)
        self._last_request = request
        if request.settings.options.progress:
            self._progress.expect(len(request))

    @keeping_grad_mode
    def _advance(self) -> list[Row]:
        """Take a step, and return the rows that it changed."""
        self._require_running("step")
        if not self.unfinished:
            return []
        if self._watch is not None and self._watch.has_changed:
            raise RuntimeError(
                "step: the weights have changed, and the cache holds the old ones' keys and "
                "values. Change them only inside a session's paused(), or after a stream has ended."
            )
        self._is_stepping = True
        try:
            if self._watch is None:
                self._load()
            rows = self._loop.step()
        except BaseException:  # the cache may now lack tokens that count as computed
            self._end("a step has failed")
            raise
        finally:
            self._is_stepping = False
        self._count_in_progress(rows)
        return rows

    def _count_in_progress(self, rows: Sequence[Row]) -> None:
        self._progress.update(row for row in rows if row.settings.options.progress)

    def _known_ids(self, ids: Sequence[int]) -> list[int]:
        known = checked("ids", ids, Sequence[int], at_least=0)
        if known and max(known) >= self._row_count:
            count = self._row_count
            raise OptionError("ids", f"holds {max(known)}, and the session has had {count} rows")
        return known

    def _finished_rows(self, ids: list[int]) -> list[Row]:
        rows: dict[int, Row] = {}
        for each in ids:
            if each in rows:
                raise OptionError("ids", f"holds {each} twice")
            if each not in self._rows:
                raise OptionError("ids", f"holds {each}, whose row has been taken already")
            if not self._rows[each].finish_reason:
                raise OptionError(
                    "ids", f"holds {each}, whose row is unfinished. Step or abort it."
                )
            rows[each] = self._rows[each]
        return list(rows.values())

    def _require_between_steps(self, action: str) -> None:
        if self._is_stepping:
            raise RuntimeError(
                f"{action}: the session is inside a step. A logits processor or an environment "
                "cannot call it."
            )

    def _require_open(self, action: str) -> None:
        self._require_between_steps(action)
        if self._end_reason is not None:
            raise RuntimeError(f"{action}: the session is over, because {self._end_reason}")

    def _require_running(self, action: str) -> None:
        self._require_open(action)
        if self._is_paused:
            raise RuntimeError(f"{action}: the session is paused")

    def _end(self, reason: str) -> None:
        """Free all but the rows, of which the finished ones can still be taken."""
        self._end_reason, self._watch = self._end_reason or reason, None
        self._loop.close()
        self._progress.close()


def run_to_end(session: Session) -> None:
    """Step until every row has finished. It makes no events, whose text takes time to decode."""
    while session.unfinished:
        session._advance()


def stream_events(
    session: Session, prompts: Prompts, options: Options
) -> Generator[Event, None, None]:
    """The events of one request in a new session, which ends with the generator.

    Rows are made as they are about to run and are not kept, so there may be any number of them.
    """
    if options.return_logits:
        raise OptionError("return_logits", "needs generate, as a stream's events hold no logits")
    if options.top_logprobs:
        raise OptionError("top_logprobs", "needs generate or a session, as events do not hold them")
    request = session._checker.check(prompts, options)

    def events() -> Generator[Event, None, None]:
        with session:
            session._loop.add_request(request)
            session._note_added(request)
            while session.unfinished:
                yield from session.step()

    return events()
