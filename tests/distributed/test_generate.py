"""The generate recipe on several ranks and stages."""

import copy
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from rollout import hub
from tests import marks, oracle, tiny
from tests.distributed import launch

pytestmark = pytest.mark.slow

PROMPTS = ["a", "A longer one, with more tokens than the rest", "a</s>b", "Now", "Then so", "é"]
STOPS = f"stop_token_ids={list(range(100, 130))}"


@pytest.fixture(scope="session")
def deep(tmp_path_factory, tokenizer):
    path = tmp_path_factory.mktemp("deep")
    model = tiny.hf("llama", num_hidden_layers=4, vocab_size=tiny.BYTE_VOCAB)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path, model


@pytest.fixture
def arguments(deep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": x}) for x in PROMPTS))
    keys = f"model.name={deep[0]} dataset.source=prompts.jsonl dataset.chat=false device=cpu "
    keys += "max_generated_tokens=20 n=3 seed=5 output_dir=out"
    return ["--config", "transformers/generate", *keys.split(), STOPS]


def run(count, arguments, *more):
    return launch.Ranks(count, launch.recipe, "generate", [*arguments, *more]).wait()


def rows(output="out"):
    return list(map(json.loads, Path(output, "rollouts.jsonl").read_text().splitlines()))


def assert_as_one_process(model, arguments, *more):
    launch.recipe("generate", [*arguments, *more, "output_dir=alone"])
    found, expected = rows(), rows("alone")
    assert [x | {"logprobs": 0} for x in found] == [x | {"logprobs": 0} for x in expected]
    for row in found:
        with torch.no_grad():
            truth = oracle.logprobs(model, row["prompt_tokens"], row["tokens"], temperature=0.7)
        assert (torch.tensor(row["logprobs"]) - truth).abs().max() < 2e-4 / 0.7
    return found


TORCHTUNE, SMALL = "model=rollout.hub.torchtune_model", "engine.max_cache_tokens=140"


@pytest.mark.parametrize(
    ("count", "stages", "more"),
    [
        (2, 1, [SMALL]),
        (3, 1, ["stream=true"]),
        (2, 2, [TORCHTUNE, "engine.layout=padded"]),
        (3, 3, [SMALL, "stop_strings=[a,e]"]),
        (4, 2, ["guidance_scale=1.5"]),
    ],
)
def test_one_seed_gives_one_file_on_any_ranks_and_stages(deep, arguments, count, stages, more):
    ended = run(count, arguments, f"pipeline_stages={stages}", *more).require_success()
    found = assert_as_one_process(deep[1], arguments, *more)
    assert {row["finish_reason"] for row in found} == {"stop", "length"}
    assert f"{sum(len(row['tokens']) for row in found)} tokens in" in ended.outputs[0]
    assert not any("Wrote" in output for output in ended.outputs[1:])


@pytest.mark.parametrize(("count", "stages", "prompts"), [(3, 1, 2), (4, 2, 1)])
def test_ranks_with_no_prompts_or_with_rows_that_stop_at_once(
    deep, arguments, count, stages, prompts
):
    more = [f"dataset.limit={prompts}", f"stop_token_ids={list(range(tiny.BYTE_VOCAB))}"]
    run(count, arguments, f"pipeline_stages={stages}", *more).require_success()
    found = assert_as_one_process(deep[1], arguments, *more)
    assert [len(row["tokens"]) for row in found] == [1] * 3 * prompts


def test_a_file_from_one_process_resumes_on_two(deep, arguments):
    launch.recipe("generate", arguments)
    path = Path("out/rollouts.jsonl")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    run(2, arguments, "resume_from_checkpoint=true").require_success()
    assert_as_one_process(deep[1], arguments)


def test_ranks_agree_on_a_seed_and_a_folder_that_the_config_leaves_open(deep, arguments):
    run(2, arguments, "seed=null", "output_dir=null").require_success()
    (folder,) = Path("outputs/generate").iterdir()
    launch.recipe("generate", ["--config", str(folder / "config.yaml"), "output_dir=out"])
    assert [row["tokens"] for row in rows(folder)] == [row["tokens"] for row in rows()]


@pytest.mark.parametrize(
    ("count", "more", "message"),
    [
        (1, ["pipeline_stages=2"], "pipeline_stages (2) must divide the number of processes (1)"),
        (3, ["pipeline_stages=2"], "pipeline_stages (2) must divide the number of processes (3)"),
        (5, ["pipeline_stages=5"], "pipeline_stages is 5, and the model has only 4 layers"),
        (2, ["pipeline_stages=2", "engine.draft=lookup"], "engine.draft does not work with"),
    ],
)
def test_what_cannot_run_is_refused_at_the_start(arguments, count, more, message):
    ended = run(count, arguments, *more)
    assert ended.statuses == [1] * count
    assert message in ended.outputs[0]
    assert not Path("out/rollouts.jsonl").exists()


def random_model(name):
    torch.nn.init.normal_((model := hub.transformers_model(name)).lm_head.weight)
    return model


def test_weights_that_a_component_draws_are_the_same_on_all_ranks(arguments):
    run(2, arguments, f"model={__name__}.random_model").require_success()


def with_own_keys(arguments, keys):
    launch.recipe("generate", [*arguments, keys[int(os.environ["RANK"])]])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("dtype=bf16", "dtype is 'fp32' on rank 0, and 'bf16' on rank 1"),
        ("metric_logger.filename=a/b", "metric_logger.filename is None on rank 0"),
        ("model.name=./other", "model has other weights on rank 1 than on rank 0"),
    ],
)
def test_ranks_that_were_given_different_things_are_refused(deep, arguments, key, message):
    shutil.copytree(deep[0], "other")
    tiny.randomize(copy.deepcopy(deep[1]), seed=1).save_pretrained("other")
    ended = launch.Ranks(2, with_own_keys, arguments, ["dtype=fp32", key]).wait()
    assert ended.statuses == [1, 1]
    assert message in ended.outputs[0]
    assert message not in ended.outputs[1]


@pytest.mark.parametrize(
    ("trouble", "stages", "message"),
    [
        ("raise", 1, "ZeroDivisionError"),
        marks.slow("raise", 2, "rank 1: Traceback"),
        marks.slow("SIGKILL", 1, "rank 1 was killed"),
        ("SIGKILL", 2, "rank 1 was killed"),
        marks.slow("SIGSTOP", 2, "rank 1 has been silent for rank_timeout (5 s)"),
    ],
)
def test_a_rank_that_fails_ends_the_others_with_its_cause(
    deep, arguments, trouble, stages, message, monkeypatch
):
    monkeypatch.setenv("TROUBLE", trouble)
    troubled = [f"pipeline_stages={stages}", "model=tests.distributed.test_generate.failing_model"]
    troubled += ["rank_timeout=5"] * (trouble == "SIGSTOP")
    ended = launch.Ranks(2, launch.recipe, "generate", [*arguments, *troubled]).wait(only=[0])
    assert ended.statuses[0] == 1
    assert message in ended.outputs[0]


def failing_model(name):
    """On rank 1, its fifth forward fails."""
    model, calls = hub.transformers_model(name), []

    def hook(*_):
        calls.append(1)
        if len(calls) == 5 and os.environ["RANK"] == "1":
            trouble = os.environ["TROUBLE"]
            return 1 / 0 if trouble == "raise" else signal.raise_signal(getattr(signal, trouble))
        return None

    model.model.layers[-1].register_forward_hook(hook)
    return model
