"""Rewards and data that were written for TRL or verl run unchanged."""

import asyncio
import json
import re
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
from datasets import Dataset

from tests.distributed import launch
from tests.runs import history, last_checkpoint

SEEN = []
REPLY = r"<think>a</think> \boxed{4}</answer>"


@pytest.fixture(autouse=True)
def _verls_data(train):
    SEEN.clear()
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"2+{answer - 2}?"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(answer)},
            "extra_info": {"index": index},
        }
        for index, answer in enumerate([4, 5, 4, 4])
    ]
    Dataset.from_list(rows).to_parquet("verl.parquet")


@pytest.fixture
def run(train, tokenizer, monkeypatch):
    """GRPO on verl's data, with a policy that always writes ``REPLY``."""
    from rollout.engine import checker
    from tests import tiny

    script = tiny.script(*[[*tokenizer.encode(REPLY, add_special_tokens=False), tiny.EOS]] * 8)
    real = checker.sampling_settings

    def scripted(options, *others):
        return real(type(options)(**vars(options) | {"logits_processors": [script]}), *others)

    monkeypatch.setattr(checker, "sampling_settings", scripted)

    def run(*nodes, keys=(), fails=False):
        common = ["dataset.source=verl.parquet", "stop_token_ids=null", "max_generated_tokens=50"]
        common += ["max_steps=1", "kl_coeff=0", "shuffle=false"]
        listed = ", ".join(
            f"{{_component_: {x if '.' in x.split(',')[0] else f'{__name__}.{x}'}}}" for x in nodes
        )
        if fails:
            return train.fails("grpo", *common, f"rewards=[{listed}]", *keys)
        train("grpo", *common, f"rewards=[{listed}]", *keys)
        return history()[-1]

    return run


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    SEEN.append((data_source, solution_str, ground_truth, extra_info))
    is_right = f"{{{ground_truth}}}" in solution_str
    return {"score": is_right + bonus, "acc": is_right, "pred": "4"}


async def async_score(solution_str, ground_truth, **kwargs):
    SEEN.append(sorted(kwargs))
    return float(f"{{{ground_truth}}}" in solution_str)


def batch_score(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(f"{{{x}}}" in text) for text, x in zip(solution_strs, ground_truths, strict=True)]


def test_verls_functions_run_on_verls_data(run):
    metrics = run("compute_score, bonus: 1", "async_score", "batch_score")
    assert [metrics[f"reward/{x}_score"] for x in ("compute", "async", "batch")] == [
        1.75,
        0.75,
        0.75,
    ]
    assert metrics["reward/compute_score/acc"] == 0.75
    # The async one starts first, as each group ends.
    assert [x for x in SEEN if isinstance(x, tuple)][2] == ("sums", REPLY, "5", {"index": 1})
    assert [x for x in SEEN if isinstance(x, list)] == [["data_source", "extra_info"]] * 8


def test_trls_rewards_run_with_a_bound_column(run):
    pytest.importorskip("trl")
    bound = "columns: {solution: reward_model.ground_truth}"
    metrics = run(
        f"trl.rewards.accuracy_reward, {bound}",
        f"trl.rewards.reasoning_accuracy_reward, {bound}",
        f"trl.rewards.get_cosine_scaled_reward, max_len: 1000000, {bound}",
        "trl.rewards.think_format_reward",
        "trl.rewards.get_repetition_penalty_reward, ngram_size: 1",
        "trl.rewards.get_soft_overlong_punishment, max_completion_len: 40, soft_punish_cache: 8",
    )
    tokens = len(REPLY) + 1
    expected = [0.75, 0.75, 0.5, 1, (len(set(REPLY)) + 1) / tokens - 1, (32 - tokens) / 8]
    assert [x for key, x in metrics.items() if key.startswith("reward/")] == pytest.approx(expected)
    assert "samples/gold_parsed" in next(Path("out/logs").glob("*.txt")).read_text()


def test_a_reward_that_is_annotated_for_messages_gets_them_for_text_prompts(run):
    pytest.importorskip("trl")
    metrics = run("trl.rewards.think_format_reward", keys=["dataset.source=data.jsonl"])
    assert metrics["reward"] == 1


@pytest.mark.parametrize("name", ["exact_answer", "math_answer"])
def test_an_answer_in_a_nested_cell_is_refused_until_its_path_is_given(run, name):
    error = run(f"rollout.rewards.{name}, column: reward_model", fails=True)
    assert "row 1" in error
    assert "column: reward_model.ground_truth" in error
    assert "columns: {answer: reward_model.ground_truth}" in run(
        f"rollout.rewards.{name}", fails=True
    )
    metrics = run(
        f"rollout.rewards.{name}, column: reward_model.ground_truth",
        f"rollout.rewards.{name}, name: bound, columns: {{answer: reward_model.ground_truth}}",
    )
    assert metrics[f"reward/{name}"] == metrics["reward/bound"] == 0.75


def only_answer(completions, answer):
    return [0] * len(answer)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            "{answer: reward_model.truth}",
            "row 1: .*'reward_model.truth'.*reward_model.ground_truth",
        ),
        ("{answr: ability}", "rewards.0.columns.answr: .* takes no such argument"),
        ("{completions: ability}", "rewards.0.columns.completions: .* from the samples"),
        ("[ability]", "rewards.0.columns must give a column for each argument"),
    ],
)
def test_a_bad_binding_is_named(run, columns, message):
    assert re.search(message, run(f"only_answer, columns: {columns}", fails=True))


def own_columns(*, completions, columns):
    return [len(columns)] * len(completions)


def test_a_reward_keeps_its_own_argument_named_columns(run):
    assert run("own_columns, columns: [a, b]")["reward"] == 2


def only_fives(completions, reward_model, **_):
    return [3 if cell["ground_truth"] == "5" else None for cell in reward_model]


def one(completions, **_):
    return [1] * len(completions)


@pytest.mark.draws_curves
def test_none_skips_a_reward_for_that_sample(run):
    metrics = run("only_fives, weight: 2", "one")
    assert (metrics["reward"], metrics["reward/only_fives"]) == (1 + 2 * 3 / 4, 3)


BOTH_STARTED = {}


async def meets_the_other(completions, **_):
    barrier = BOTH_STARTED.setdefault("barrier", asyncio.Barrier(2))
    await asyncio.wait_for(barrier.wait(), 30)
    return [2] * len(completions)


def uses_alarm(completions, **_):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
    return [threading.current_thread() is threading.main_thread()] * len(completions)


def test_coroutines_run_at_the_same_time_and_plain_rewards_on_the_main_thread(run):
    metrics = run("meets_the_other", "uses_alarm", "meets_the_other, name: second")
    assert metrics["reward"] == 5


def with_trls_arguments(completions, extra_info, trainer_state, log_metric, log_extra):
    SEEN.append((trainer_state.global_step, trainer_state.max_steps))
    for cell in extra_info:
        log_metric("index", cell["index"])
    log_metric("loss", 7)
    log_metric("grader_seconds", 1000)
    log_extra("index", [cell["index"] for cell in extra_info])
    return [{"score": 0, f"only_{cell['index']}": 1} for cell in extra_info]


def through_kwargs(completions, **kwargs):
    return [kwargs["trainer_state"].global_step + len(ids) for ids in kwargs["completion_ids"]]


@pytest.mark.draws_curves
def test_trainer_state_log_metric_and_log_extra_work_as_in_trl(run):
    keys = ["max_steps=2", "eval.holdout=1", "batch_size=3"]
    metrics = run("with_trls_arguments", "through_kwargs", keys=keys)
    assert SEEN == [(0, 2), (0, 2), (1, 2), (2, 2)]
    assert (metrics["index"], metrics["logged/loss"]) == (1, 7)
    assert metrics["reward/through_kwargs"] == 1 + len(REPLY) + 1
    assert json.loads(Path("out/metrics.jsonl").read_text().splitlines()[0])["seconds"] < 1000
    assert history(name="eval")[0]["samples"][0]["index"] == 3


@pytest.mark.draws_curves
@pytest.mark.slow
def test_what_rewards_log_is_the_same_on_two_ranks(train):
    node = f"rewards=[{{_component_: {__name__}.with_trls_arguments}}]"
    keys = ["dataset.source=verl.parquet", node, "max_steps=1", "kl_coeff=0", "eval.holdout=2"]
    train("grpo", *keys, "output_dir=alone")
    launch.Ranks(2, launch.recipe, "grpo", train.arguments("grpo", *keys)).wait().require_success()
    for name in ("metrics", "eval"):
        ours, alone = (history(folder, name)[0] for folder in ("out", "alone"))
        logged = [key for key in alone if "reward" in key or key in ("index", "samples")]
        assert [ours[key] for key in logged] == [alone[key] for key in logged]


def sees_the_tag(completions, **_):
    return [messages[0]["content"].endswith("</answer>") for messages in completions]


@pytest.mark.parametrize("is_included", [False, True])
def test_a_reward_sees_the_stop_string_if_it_is_included(run, is_included):
    keys = ["stop_strings=['</answer>']", *(["include_stop_string=true"] if is_included else [])]
    assert run("sees_the_tag", keys=keys)["reward"] == is_included


def exits(completions, trainer_state, **_):
    return sys.exit(0) if trainer_state.global_step == 2 else [0] * len(completions)


async def exits_later(completions, trainer_state, **_):
    return exits(completions, trainer_state)


class ExitsWhenBuilt:
    def __init__(self):
        sys.exit(0)


@pytest.mark.parametrize("name", ["exits", "exits_later"])
def test_a_reward_that_exits_is_an_error_and_the_last_step_is_saved(run, name):
    assert re.search(
        f"reward {name} raised .*SystemExit", run(name, keys=["max_steps=12"], fails=True)
    )
    assert last_checkpoint().name == "step_000002"


def test_a_component_that_exits_is_an_error(run):
    assert "SystemExit" in run("ExitsWhenBuilt", fails=True)


def slow(completions, **_):
    time.sleep(0.5)
    return [0] * len(completions)


async def slow_coroutine(completions, **_):
    await asyncio.sleep(1)
    return [0] * len(completions)


def slow_environment(turn):
    time.sleep(0.5)


def test_a_reward_or_an_environment_that_hangs_is_named(run, monkeypatch, capsys):
    monkeypatch.setattr("rollout.usercode.background.PATIENCE_SECONDS", 0.2)
    run("slow_coroutine", "slow", keys=[f"environment={__name__}.slow_environment"])
    waits = re.findall("Still waiting for (.*), after", capsys.readouterr().err)
    assert waits == ["the environment", "the reward slow", "the reward slow_coroutine"]
