"""A run's evaluations: each set is sampled by itself, and gets metrics under its name."""

from collections.abc import Callable
from dataclasses import dataclass

from rollout.data.task import Task
from rollout.evaluation import Metrics, mean
from rollout.rewards.calling import Position
from rollout.trainer.collector import Collector
from rollout.trainer.experience import Experience, describe, slices, timed
from rollout.trainer.learner import Learner

_OVER_ALL_SETS = ("reward", "kl", "teacher_kl", "entropy", "response_length", "stop_rate", "pass@1")


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    sets: dict[str, Experience]  # by the prefixes of their metrics


def evaluate(
    collector: Collector,
    learner: Learner,
    position: Position,
    seed_for: Callable[..., int],
    earlier: Metrics,
) -> Evaluation:
    """The random numbers are the same each time, so that only the policy differs.

    Args:
        seed_for: It seeds the global generators for a purpose, and returns the seed.
        earlier: The metrics of the evaluation before.
    """
    metrics, sets = Metrics(), {}
    for task in collector.mix.evaluations:
        prefix = f"{task.name}/" if task.name else ""
        seed = seed_for("evaluate", *filter(None, [task.name]))
        sets[prefix] = experience = collector.evaluate(task, seed, position)
        own = describe(experience, is_one_set=True)
        with timed("score", own):
            own |= learner.divergences(experience.out)
        metrics |= {prefix + name: value for name, value in own.items()}
        if any(task.key in x.parts for x in collector.rewards) or task.environments.has_agent:
            metrics |= _summary(task, experience, prefix, earlier)
    if "" not in sets:  # each set then counts the same, however large it is
        metrics |= {name: mean(metrics.get(x + name) for x in sets) for name in _OVER_ALL_SETS}
    return Evaluation(metrics, sets)


def _summary(task: Task, experience: Experience, prefix: str, earlier: Metrics) -> Metrics:
    """Of the set, and of each ``data_source`` in it."""
    metrics, every = Metrics(), {"": list(range(len(task.examples)))}
    for source, indices in (every | slices(task.examples, by_part=False)).items():
        start, groups = prefix + source, set(indices)
        scores = [(x.group, x.score) for x in experience.episodes if x.group in groups]
        before = {k.removeprefix(start): x for k, x in earlier.items() if k.startswith(start)}
        summary = task.passing.summary(scores, len(groups), task.sampling.n, before)
        metrics |= {start + name: value for name, value in summary.items()}
    return metrics
