"""This rank's groups in one decode loop: their rows, their environments and their samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch import nn

from rollout.distributed.groups import Group, all_gather
from rollout.distributed.pipeline import StageLink
from rollout.engine.collect import collect
from rollout.engine.core import EngineCore
from rollout.engine.loop import timed
from rollout.engine.options import EngineOptions, Options
from rollout.engine.request import Request
from rollout.engine.row import Row
from rollout.environments.building import Interaction
from rollout.environments.calling import Turn
from rollout.environments.life_cycle import Episode, with_observation
from rollout.errors import PromptError
from rollout.models.tokenizers import Tokenizer
from rollout.result import Rollouts, Stats
from rollout.train.backlog import SavedRow, restore_row
from rollout.train.data import Example, Sample


@dataclass(frozen=True, kw_only=True)
class GeneratorSettings:
    policy: nn.Module
    tokenizer: Tokenizer
    engine_options: EngineOptions
    options: Options
    negative_prompt: Any  # for guidance: one that serves every prompt, or None
    interaction: Interaction
    largest_row: int  # in cached tokens
    max_environments: int | None = None  # that one pipeline has open, with an environment_factory
    group: Group
    stages: int  # of each pipeline. Without pipeline stages, each rank is a pipeline of one

    @property
    def max_new_tokens(self) -> int:
        return cast(int, self.options.max_new_tokens)


@dataclass(eq=False, kw_only=True)
class LiveGroup:
    """A prompt and its samples, on the pipeline that decodes them."""

    example: Example
    seed: int
    number: int  # the ``prompt_index`` that its environment sees
    saved_rows: list[SavedRow] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)  # one per sample, if it has any
    rows: list[Row] = field(default_factory=list)
    samples: dict[Row, Sample] = field(default_factory=dict)  # of the kept rows that have ended

    @property
    def has_ended(self) -> bool:
        return all(row.finish_reason for row in self.rows)

    @property
    def kept_rows(self) -> list[Row]:
        """All but those whose environment failed before the policy wrote anything."""
        return [row for row in self.rows if row.completion]

    @property
    def kept_samples(self) -> list[Sample]:
        return [self.samples[row] for row in self.kept_rows]


class Generator:
    """One step's decode loop. Every rank must make one, and load the weights by entering it.

    Args:
        version: The policy version of the tokens that it samples.
        side_by_side: Keep the rows level with each other, by reading all prompts first.
    """

    def __init__(
        self,
        settings: GeneratorSettings,
        n: int,
        temperature: float,
        version: int,
        *,
        side_by_side: bool,
    ) -> None:
        self._settings, self._version, self.stats = settings, version, Stats()
        self._options = replace(settings.options, n=n, temperature=temperature)
        group, stages = settings.group, settings.stages
        self.pipeline, self.pipelines = group.rank // stages, group.size // stages
        # A pipeline's stages all hold its rows. The last one has the environments and the rewards.
        self.is_last_stage = group.rank % stages == stages - 1
        with timed(self.stats):
            link = StageLink(group, stages) if stages > 1 else None
            core = EngineCore(settings.policy, settings.tokenizer, settings.engine_options, link)
            self.loop = core.loop(self.stats, settings.largest_row, prefills_first=side_by_side)
        self._core = core
        self._groups: dict[Row, LiveGroup] = {}

    def __enter__(self) -> "Generator":
        with timed(self.stats):
            self._core.model.load()
        return self

    def __exit__(self, *_: object) -> None:
        self.loop.close()

    def start(self, groups: Sequence[LiveGroup]) -> list[tuple[LiveGroup, Row]]:
        """Queue the groups' rows, and return those that have ended. Every rank must call it."""
        n = self._options.n
        if self._settings.interaction.factories is not None:
            self._start_episodes(groups)
        if not groups:
            return []
        with timed(self.stats):
            request = self._request(groups)
            rows = list(request.rows(first_id=len(self._groups)))
        for index, group in enumerate(groups):
            group.rows = rows[index * n : (index + 1) * n]
            self._groups |= dict.fromkeys(group.rows, group)
            for row, saved in zip(group.rows, group.saved_rows, strict=False):
                restore_row(row, saved)
            for row, episode in zip(group.rows, group.episodes, strict=False):
                if episode.error is not None:
                    row.finish_reason, row.error = "error", episode.error
        self.loop.add_rows(request, [row for row in rows if not row.finish_reason])
        return self._note_ended(rows)

    def step(self) -> list[tuple[LiveGroup, Row]]:
        """Run one forward, and return the rows that it has ended."""
        return self._note_ended(self.loop.step())

    def rollouts(self, rows: Sequence[Row]) -> Rollouts:
        return collect(rows, None, self._core.model.policy)

    def _note_ended(self, rows: Sequence[Row]) -> list[tuple[LiveGroup, Row]]:
        if not self.is_last_stage:
            return []
        ended = [(self._groups[row], row) for row in rows if row.finish_reason]
        for group, row in ended:
            if row.completion:
                group.samples[row] = self._sample(group, row)
        return ended

    def _sample(self, group: LiveGroup, row: Row) -> Sample:
        sample = Sample.of(row, group.example, self._settings.interaction.parser)
        if group.episodes:
            episode = group.episodes[group.rows.index(row)]
            prompt = with_observation(group.example.prompt, episode.observation)
            example = replace(group.example, prompt=prompt, tokens=row.prompt)
            sample = replace(sample, example=example, environment=episode.value)
        return sample

    def _start_episodes(self, groups: Sequence[LiveGroup]) -> None:
        """The last stage makes the environments. The others get only what those first said."""
        factories, n = self._settings.interaction.factories, self._options.n
        assert factories is not None
        new = [group for group in groups if not group.episodes]
        rows = [
            (x.example.prompt, x.example.columns, x.example.where) for x in new for _ in range(n)
        ]
        episodes = factories.start(rows) if self.is_last_stage else []
        if (stages := self._settings.stages) > 1:
            starts = [Episode(observation=x.observation, error=x.error) for x in episodes]
            by_rank = all_gather(starts, self._settings.group)
            if not self.is_last_stage:
                episodes = by_rank[(self.pipeline + 1) * stages - 1]
        for index, group in enumerate(new):
            group.episodes = episodes[index * n : (index + 1) * n]

    def _request(self, groups: Sequence[LiveGroup]) -> Request:
        settings, options, n = self._settings, self._options, self._options.n
        examples, seeds = [x.example for x in groups], [x.seed for x in groups]
        prompts: list[Any] = [example.tokens for example in examples]
        if settings.interaction.factories is not None:  # each sample has a prompt of its own
            prompts = [
                with_observation(group.example.chat_input, episode.observation)
                for group in groups
                for episode in group.episodes
            ]
            examples = [example for example in examples for _ in range(n)]
            seeds = [seed * n + sample for seed in seeds for sample in range(n)]
            options = replace(options, n=1)
        options = replace(
            options, seed=seeds, chat_template_kwargs=None, environment=self._environment(groups)
        )
        if options.environment is not None or settings.negative_prompt is not None:
            # The prompts are encoded already, and these two are not.
            options.chat_template_kwargs = [example.template_kwargs for example in examples]
        if settings.negative_prompt is not None:
            options.negative_prompts = [settings.negative_prompt] * len(prompts)
        try:
            request = self._core.checker.check(prompts, options)
        except PromptError as error:
            error.locate(examples[error.index].where)
            raise
        return replace(request, settings=replace(request.settings, first_version=self._version))

    def _environment(self, groups: Sequence[LiveGroup]) -> Callable[[Turn], Any] | None:
        """A group's rows are numbered anew in each step, but its environment sees no change."""
        interaction, n = self._settings.interaction, self._options.n
        if not interaction.has_turns:
            return None

        def reply(turn: Turn) -> Any:
            group, sample = groups[turn.index // n], turn.index % n
            turn = replace(turn, index=group.number * n + sample, prompt_index=group.number)
            if group.episodes:
                return group.episodes[sample].reply(turn)
            return interaction.reply(turn, group.example.prompt, group.example.columns)

        return reply
