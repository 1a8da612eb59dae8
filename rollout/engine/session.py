"""``Session``: the one driver of the decode loop. Its callers know rows by their ids."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Self

from torch import nn

from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import require_equal
from rollout.engine.budget import plan_budget
from rollout.engine.checker import RequestChecker
from rollout.engine.events import Event, Reporter
from rollout.engine.live_model import LiveModel
from rollout.engine.loop import Changes, DecodeLoop, timed
from rollout.engine.options import EngineOptions, Options
from rollout.engine.pipelining import Pipeline, common_budget
from rollout.engine.prompts import Prompts
from rollout.engine.request import Request
from rollout.engine.row import Row
from rollout.engine.sampling import Sampler
from rollout.engine.snapshot import Form, Snapshot, collect
from rollout.engine.weight_watch import WeightWatch
from rollout.errors import OptionError
from rollout.kernels.modes import keeping_grad_mode
from rollout.models.stages import Stage
from rollout.models.tokenizers import wrap_tokenizer
from rollout.result import Rollouts, Stats, stats_since
from rollout.schema import checked, from_arguments
from rollout.terminal import ProgressBar


class Update(NamedTuple):
    """What one step of a stream has brought."""

    events: list[Event]
    finished: list[Snapshot]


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
        keeps_histories: bool = False,
        side_by_side: bool = False,
        first_version: int = 0,
        link: StageLink | None = None,
        largest_row: int = 0,
    ) -> None:
        """Check the model against the options. Nothing is allocated yet.

        Args:
            starts_later: Whether the caller may change the model before the first step.
            is_open_ended: Whether more requests may follow the first, with sizes not yet known.
            keeps_histories: Leave a finished row in the cache, for prompts that go on from it.
            side_by_side: Keep the rows level with each other, by reading all prompts first.
            first_version: The policy version of the tokens before the first pause.
            link: Makes this one stage of a pipeline, which cannot abort or pause. All the stages
                must make the same calls.
            largest_row: For a pipeline, the cached tokens of the longest row that may come.
        """
        self.stats, self._stats_taken = Stats(), Stats()
        self._loop: Any  # a pipeline has only some of a loop's methods
        link = link if link and link.stages > 1 else None
        with timed(self.stats):
            wrapped = None if tokenizer is None else wrap_tokenizer(tokenizer)
            stage = Stage(link.stage, link.stages) if link else None
            probe = wrapped.processor.probe if wrapped and wrapped.processor else None
            self.model = LiveModel(model, options, stage, probe)
            policy, layout = self.model.policy, self.model.layout
            budget = replace(
                plan_budget(self.model, options),
                prefills_first=side_by_side,
                is_open_ended=is_open_ended,
                keeps_histories=keeps_histories,
            )
            if link is not None:
                budget = common_budget(budget, link.ranks)
                require_equal("engine.layout", layout, link.ranks)
            self.checker = RequestChecker(policy, wrapped, budget, layout, options.compile)
            sampler = Sampler(self.checker.never_sampled, policy.device)
            sampler.policy_version = first_version
            parts = self.model, budget, sampler, self.stats
            self._loop = Pipeline(link, largest_row, *parts) if link else DecodeLoop(*parts)
        # The caller's code runs between the steps of such a session, and may change the weights.
        self._watched_model = model if starts_later else None
        self._watch: WeightWatch | None = None
        if starts_later:
            self.model.mark_stale()
        self._progress = ProgressBar(self.stats)
        self._reporters: dict[Row, Reporter] = {}  # of the unfinished rows that have had events
        self._rows: dict[int, Row] = {}  # by id, until they are taken
        self._row_count = self._prompt_count = 0
        self._last_form = Form()  # even an empty result has a temperature and a pad id
        self._is_paused = self._is_stepping = False
        self._end_reason: str | None = None

    def __enter__(self) -> Self:
        self._require_running("with")
        self._load()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None and isinstance(self._loop, Pipeline):
            self._loop.finish_messages()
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
        with timed(self.stats):
            request = self.checker.check(prompts, from_arguments(Options, options))
            self.checker.require_result_fits(request, len(request))
        return self.submit(request)

    def submit(self, request: Request, resume: Sequence[Snapshot | None] = ()) -> list[int]:
        """``add``, for a request that ``checker`` has made.

        Args:
            resume: For each row, any snapshot from which it goes on. With the same prompt, seed and
                weights, it gets the tokens that it would have got without the break.
        """
        self._require_open("add")
        with timed(self.stats):
            rows = list(request.rows(self._row_count, self._prompt_count))
            for row, snapshot in zip(rows, resume, strict=False):
                if snapshot is not None:
                    row.resume(snapshot)
            self._loop.add_rows(request, [row for row in rows if not row.finish_reason])
            self._note_added(request)
            self._rows.update((row.id, row) for row in rows)
        return [row.id for row in rows]

    def stream(self, request: Request, *, with_events: bool) -> Generator[Update, None, None]:
        """Run one request in a new session, which ends with the generator.

        Rows are made as they are about to run and are not kept, so there may be any number of them.
        """
        with self:
            self._loop.add_request(request)
            self._note_added(request)
            while self.unfinished:
                rows, finished, _ = self._advance()
                events = self._events(rows) if with_events else []
                yield Update(events, [row.copy() for row in finished])

    def step(self) -> list[Event]:
        """Run one forward, and return an event for each token that it sampled, which may be none.

        If all unfinished rows wait for an environment, it waits briefly for a reply instead.
        """
        return self._events(self._advance().rows)

    def advance(self) -> list[int]:
        """``step``, with no events, whose text takes time. Returns the ids of the rows it ended."""
        return [row.id for row in self._advance().finished]

    def snapshot(self, row_id: int, sampled: int | None = None) -> Snapshot:
        """A copy of a row as it is, or as it was when it had sampled so many tokens."""
        return self._rows[row_id].copy(sampled)

    def sampled_count(self, row_id: int) -> int:
        return self._rows[row_id].sampled_in_all

    def pop(self, row_id: int) -> Snapshot:
        """Remove a row that has finished, or any row of a session that is about to end."""
        return self._rows.pop(row_id).copy()

    def forget(self, tokens: Sequence[int]) -> None:
        """With ``keeps_histories``: no later prompt will go on from these tokens."""
        self._loop.forget(tokens)

    def hold(self, row_id: int, sampled: float) -> None:
        """Show the environment no turn that ends with so many sampled tokens or more, for now."""
        self._rows[row_id].hold_from = sampled

    def abort(self, ids: Sequence[int]) -> None:
        """End these rows with the reason ``"abort"``, keep their tokens, and free their cache.

        A row that has finished stays as it is. An aborted row gets no further event. It also works
        once the session is over, so that ``take`` can return the rows that were unfinished.
        """
        self._require_between_steps("abort")
        rows = [self._rows[each] for each in set(self._known_ids(ids)) if each in self._rows]
        rows = [row for row in rows if not row.finish_reason]
        self._loop.abort(rows)
        for row in rows:
            self._reporters.pop(row, None)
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
        with timed(self.stats):
            for row in rows:
                row.make_mask_if_finished()
            out = collect(rows, rows[0].form if rows else self._last_form, self.model.policy.device)
        out.stats = stats_since(self._stats_taken, self.stats)
        self._stats_taken = replace(self.stats)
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
            if self.model.policy.sharding.is_sharded:
                self._end("a pause has failed while the weights were sharded")
            raise
        finally:
            self._is_paused = False
        if self._end_reason is None:
            self._load()

    @keeping_grad_mode
    def _load(self) -> None:
        with timed(self.stats):
            self.model.load()
            if self._watch is None and self._watched_model is not None:
                self._watch = WeightWatch(self._watched_model)

    def _note_added(self, request: Request) -> None:
        self._row_count += len(request)
        self._prompt_count += len(request.prompts)
        self._last_form = request.settings.form
        if request.settings.options.progress:
            self._progress.expect(len(request))

    @keeping_grad_mode
    def _advance(self) -> Changes:
        self._require_running("step")
        if not self.unfinished:
            return Changes([], [], [])
        if self._watch is not None and self._watch.has_changed:
            raise RuntimeError(
                "step: the weights have changed, and the cache holds the old ones' keys and "
                "values. Change them only inside a session's paused(), or after a stream has ended."
            )
        self._is_stepping = True
        try:
            if self._watch is None:
                self._load()
            changes = self._loop.step()
        except BaseException:  # the cache may now lack tokens that count as computed
            self._end("a step has failed")
            raise
        finally:
            self._is_stepping = False
        self._rows |= {row.id: row for row in changes.successors if row.id in self._rows}
        self._count_in_progress(changes.finished)
        return changes

    def _events(self, rows: Sequence[Row]) -> list[Event]:
        """An event for each sampled token of these rows that has had none yet."""
        events: list[Event] = []
        for row in dict.fromkeys(rows):
            reporter = self._reporters.pop(row, None) or Reporter(row.settings.tokenizer)
            events += reporter.new_events(row)
            if not row.finish_reason:
                self._reporters[row] = reporter
        return events

    def _count_in_progress(self, finished: Sequence[Row]) -> None:
        self._progress.update(sum(row.settings.options.progress for row in finished))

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
