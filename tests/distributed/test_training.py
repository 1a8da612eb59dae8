"""PPO and GRPO on FSDP2."""

import json
import os
import signal
import subprocess
import sys
from importlib import import_module
from itertools import compress
from pathlib import Path

import pytest
import torch
from rollout.recipes.grpo import ALGORITHMS
from transformers import AutoModelForCausalLM

from rollout.distributed import fsdp
from rollout.distributed.ranks import Ranks
from rollout.trainer import checkpoint
from rollout.trainer.checkpoint import Checkpoints, Progress
from rollout.trainer.updater import Updater
from tests import marks, tiny, tiny_vision
from tests.distributed import launch
from tests.recipes import toy
from tests.runs import OWN, assert_same_run, history, last_checkpoint, rewards, weights
from tests.saved_models import save_tiny

pytestmark = pytest.mark.slow

STEADY = rewards("spy")  # it draws no random number, which would differ by rank
# After one update from zero, this optimizer's momentum is the gradient.
GRADIENTS = [
    "optimizer={_component_: torch.optim.SGD, momentum: 0.9, lr: 1e-3}",
    "clip_grad_norm=null",
    "max_steps=1",
    "ppo_epochs=1",
    "ppo_batch_size=null",
]
TORCHTUNE = "policy_model=rollout.hub.torchtune_model"


def start(count, train, recipe, *overrides):
    return launch.Ranks(count, launch.recipe, recipe, train.arguments(recipe, STEADY, *overrides))


@pytest.mark.parametrize(
    ("recipe", "count", "more"),
    [
        ("ppo", 2, ["batch_size=5", "n=1", "whiten_rewards=true", "gradient_accumulation_steps=3"]),
        (
            "grpo",
            2,
            ["batch_size=3", "n=3", "forward_batch_size=2", "max_tokens_per_pass=30", TORCHTUNE],
        ),
        (
            "grpo",
            3,
            ["batch_size=1", "n=2", "seed=3", "loss_normalisation=sequence", "lora.rank=2"],
        ),
    ],
)
def test_ranks_give_one_ranks_gradients_and_metrics(train, recipe, count, more):
    more = [*GRADIENTS, "max_generated_tokens=12", *more]
    start(count, train, recipe, *more).wait().require_success()
    train(recipe, STEADY, *more, "output_dir=alone")
    assert_same_gradients("out", "alone")


def assert_same_gradients(output, expected):
    ours, theirs = weights(output, "optimizer"), weights(expected, "optimizer")
    assert ours.keys() == theirs.keys()
    first = history(output)[0]
    assert first["max_response_length"] > first["response_length"], "the lengths must differ"
    assert history(output)[0]["grad_norm"] > 0.01
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 1e-5 * gradient.norm(), (output, name)
    assert_same_run(output, expected)


def one_after_another(rank, commands):
    from rollout.recipes import grpo

    from rollout.config.reading import load_config

    for _, name, *keys in commands:
        grpo.grpo(load_config(grpo.Config, name, keys), Ranks.of(torch.distributed.group.WORLD))


def on_two_ranks_and_alone(train, common, variants):
    """Run GRPO with each variant's keys in both ways. Returns the pairs of output folders."""
    commands, folders = [], []
    for index, keys in enumerate(variants):
        shared, alone = f"out{index}", f"alone{index}"
        commands.append(train.arguments("grpo", *common, *keys, f"output_dir={shared}"))
        folders.append((shared, alone))
    launch.in_group(2, one_after_another, commands)
    for keys, (_, alone) in zip(variants, folders, strict=True):
        train("grpo", *common, *keys, "pipeline_stages=1", f"output_dir={alone}")
    return folders


def test_each_algorithm_gives_one_ranks_gradients_and_metrics(train):
    tiny.randomize(tiny.llama(vocab=tiny.BYTE_VOCAB), seed=3).save_pretrained("teacher")
    teacher = "teacher_model={_component_: rollout.hub.transformers_model, name: teacher}"
    variants = [[f"algorithm={name}"] for name in ALGORITHMS]
    variants.append([*OWN, "mask_truncated_completions=true", "entropy_coef=0.1"])
    variants.append(
        ["algorithm=dapo", teacher, "ppo_batch_size=4", "keep_best=true", "eval.holdout=1"]
    )
    common = [STEADY, *GRADIENTS, "batch_size=3", "n=3", "max_generated_tokens=12"]
    for shared, alone in on_two_ranks_and_alone(train, common, variants):
        assert_same_gradients(shared, alone)


def fit_in_a_script(rank, folder, rows):
    import rollout
    from tests.recipes import toy

    keys = {"max_steps": 2, "max_generated_tokens": 6, "n": 2, "eval": {"holdout": 0}}
    run = rollout.fit(
        "grpo",
        "smollm2/grpo",
        policy_model=AutoModelForCausalLM.from_pretrained(folder),
        dataset=rows,
        rewards=[toy.spy],
        output_dir="alone" if rank is None else "out",
        optimizer={"eps": 1e-4},
        **keys,
    )
    assert len(run.metrics) == 2


def test_fit_runs_on_the_callers_process_group(train):
    launch.in_group(2, fit_in_a_script, train.folder, ["One", "Two", "Three"])
    fit_in_a_script(None, train.folder, ["One", "Two", "Three"])
    assert_same_run("out", "alone")


def test_the_command_launches_ranks_whose_conversations_reach_the_rewards(train, monkeypatch):
    from rollout.config.command import main

    keys = ["--config", "transformers/generate", f"model.name={train.folder}", "device=cpu", "n=2"]
    keys += ["dataset.source=data.jsonl", "max_generated_tokens=60", rewards("turns")]
    keys += ["environment=tests.recipes.toy.echo", f"stop_token_ids={list(range(100, 140))}"]
    paths = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path[1:]])}
    environment = os.environ | paths | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [Path(sys.executable).with_name("rollout"), "run", "--nproc_per_node=2"]
    command += ["--local_addr=127.0.0.1", "generate", *keys, "output_dir=out"]
    subprocess.run(command, env=environment, check=True, timeout=launch.PATIENCE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    main(["run", "generate", *keys, "output_dir=alone"])
    ours, theirs = (history(x, "rollouts") for x in ("out", "alone"))
    assert [row["conversation"] for row in ours] == [row["conversation"] for row in theirs]
    assert max(len(row["conversation"]) for row in ours) == 5


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        (
            "ppo",
            ["value_model={_component_: rollout.hub.value_model, name: '${policy_model.name}'}"],
        ),
        marks.slow("grpo", [TORCHTUNE, "lora.rank=2", "enable_activation_checkpointing=true"]),
    ],
)
def test_a_checkpoint_resumes_on_any_number_of_ranks(train, recipe, more):
    more = [*more, "eval.holdout=1", "optimizer.eps=1e-4"]
    train(recipe, STEADY, *more, "output_dir=alone")
    start(2, train, recipe, *more, "max_steps=1").wait().require_success()
    train(recipe, STEADY, *more, "max_steps=2", "resume_from_checkpoint=true")
    start(2, train, recipe, *more, "resume_from_checkpoint=true").wait().require_success()
    assert_same_run("out", "alone")
    ours, theirs = (AutoModelForCausalLM.from_pretrained(f"{x}/policy") for x in ("out", "alone"))
    assert ours.config.architectures == theirs.config.architectures
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


def test_a_resumed_run_on_two_ranks_equals_an_unbroken_one(train):
    more = ["dtype=bf16", "fp32_master_weights=true", "lora.rank=2"]
    more += ["enable_activation_checkpointing=true"]
    start(2, train, "ppo", *more, "max_steps=2", "output_dir=whole").wait().require_success()
    start(2, train, "ppo", *more, "max_steps=1").wait().require_success()
    start(
        2, train, "ppo", *more, "max_steps=2", "resume_from_checkpoint=true"
    ).wait().require_success()
    assert history() == history("whole")
    torch.testing.assert_close(weights(), weights("whole"), atol=0, rtol=0)


def on_the_last_two_ranks(rank, name, arguments):
    from rollout.config.reading import load_config
    from rollout.distributed.ranks import Ranks

    handle = torch.distributed.new_group([1, 2])
    if rank > 0:
        os.environ["WORLD_SIZE"] = "2"  # a config is checked before any group exists
        module = import_module(f"rollout.recipes.{name}")
        config = load_config(module.Config, arguments[1], arguments[2:])
        getattr(module, name)(config, Ranks.of(handle))


def test_training_and_pipelines_run_on_a_group_that_is_not_the_world(train):
    more = ["max_steps=2", "optimizer.eps=1e-4"]
    launch.in_group(3, on_the_last_two_ranks, "ppo", train.arguments("ppo", STEADY, *more))
    train("ppo", STEADY, *more, "output_dir=alone")
    assert_same_run("out", "alone")

    keys = ["--config", "transformers/generate", f"model.name={train.folder}", "device=cpu"]
    keys += ["dataset.source=data.jsonl", "max_generated_tokens=5"]
    found = []
    for stages in (1, 2):
        own = [*keys, f"pipeline_stages={stages}", f"output_dir=stages-{stages}"]
        launch.in_group(3, on_the_last_two_ranks, "generate", own)
        lines = Path(f"stages-{stages}/rollouts.jsonl").read_text().splitlines()
        found.append([json.loads(line)["tokens"] for line in lines])
    assert len(found[0]) == 6
    assert found[0] == found[1]


def test_an_optimizer_that_cannot_step_shards_is_refused_before_a_model_loads(train):
    ended = start(2, train, "grpo", "optimizer=torch.optim.Adafactor", "policy_model.name=./none")
    assert "torch.optim.Adafactor does not work on sharded weights" in ended.wait().outputs[0]


def on_rank_one(*, completions):
    """0, and trouble in the third step."""
    on_rank_one.calls = getattr(on_rank_one, "calls", 0) + 1
    if on_rank_one.calls == 3 and os.environ.get("RANK") == "1":
        signal.raise_signal(getattr(signal, os.environ["TROUBLE"]))
    return [0] * len(completions)


@pytest.mark.parametrize(
    ("trouble", "status", "message", "saved"),
    [
        ("NO_SIGNAL", 1, "rank 1: the reward on_rank_one raised AttributeError", 2),
        marks.slow("SIGKILL", 1, "rank 1 was killed", 2),
        ("SIGTERM", 143, "Interrupted. To go on", 3),
    ],
)
def test_after_one_rank_fails_the_last_checkpoint_resumes(
    train, trouble, status, message, saved, monkeypatch
):
    monkeypatch.setenv("TROUBLE", trouble)
    more = ["save_every_n_steps=2", "optimizer.eps=1e-4"]
    both = f"{STEADY[:-1]}, {{_component_: {__name__}.on_rank_one}}]"
    ended = start(2, train, "grpo", *more, both).wait()
    assert ended.statuses == [status, -9 if trouble == "SIGKILL" else status]
    assert message in ended.outputs[0]
    assert last_checkpoint().name == f"step_{saved:06}"
    train("grpo", *more, both, "resume_from_checkpoint=true")
    train("grpo", *more, both, "output_dir=alone")
    assert_same_run("out", "alone")


def test_two_launchers_joined_as_two_nodes_complete_a_run(train):
    command = [Path(sys.executable).with_name("tune"), "run", "--nnodes=2", "--nproc_per_node=1"]
    command += ["--rdzv_backend=c10d", f"--rdzv_endpoint=127.0.0.1:{launch.free_port()}"]
    command += ["--local_addr=127.0.0.1", "rollout/recipes/grpo"]
    more = ["max_steps=2", "optimizer.eps=1e-4"]
    command += train.arguments("grpo", STEADY, *more)
    paths = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path[1:]])}
    environment = os.environ | paths | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    launchers = [subprocess.Popen(command, env=environment) for _ in range(2)]
    try:
        assert [each.wait(launch.PATIENCE) for each in launchers] == [0, 0]
    finally:
        for each in launchers:
            each.terminate()
    train("grpo", STEADY, *more, "output_dir=alone")
    assert_same_run("out", "alone")


def test_stages_give_one_processes_tokens_and_update(train):
    """Also with turns, carried groups, a life cycle, and models that are loaded in parts."""
    tiny.scalar("sequence", tiny.BYTE_VOCAB).save_pretrained("judge")
    judge = "{_component_: rollout.hub.value_model, name: judge}"
    judged = (
        f"rewards=[{{_component_: rollout.rewards.reward_model, model: {judge}, batch_size: 2}}]"
    )
    turns = ["environment=tests.recipes.toy.slow_echo", "max_generated_tokens=30"]
    carried = ["partial_rollouts=true", "dynamic_sampling=true", "max_steps=3"]
    variants = [
        ["pipeline_stages=2", TORCHTUNE, "top_logprobs=2"],
        ["pipeline_stages=2", "lora.rank=2", "guidance_scale=1.5", *turns, *carried, judged],
        ["pipeline_stages=2", "environment_factory=tests.distributed.test_training.Steady"],
        ["engine.max_batch_size=4", *turns, *carried, judged],
    ]
    common = [STEADY, *GRADIENTS, "batch_size=3", "n=3", "max_generated_tokens=12"]
    folders = on_two_ranks_and_alone(train, common, variants)
    for keys, (shared, alone) in zip(variants, folders, strict=True):
        ours, theirs = history(shared, "samples"), history(alone, "samples")
        assert [x["completion"] for x in ours] == [x["completion"] for x in theirs]
        compare = assert_same_run if "max_steps=3" in keys else assert_same_gradients
        compare(shared, alone)


def test_options_work_in_pairs_on_two_ranks_as_on_one(train):
    """Any two of the options meet in all four of their states."""
    options = ["partial_rollouts=true", "dynamic_sampling=true", "lora.rank=2"]
    switches = [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    common = [STEADY, *GRADIENTS, "max_steps=2", "batch_size=2", "n=3", "max_generated_tokens=12"]
    variants = [
        [f"algorithm={algorithm}", *compress(options, row)]
        for algorithm, row in zip(("gspo", "cispo", "rloo", "reinforce_pp"), switches, strict=True)
    ]
    for shared, alone in on_two_ranks_and_alone(train, common, variants):
        assert_same_run(shared, alone)


class Steady(toy.Counting):
    def reset(self, letters):
        return letters[:3]


def test_hybrid_models_and_towers_are_sharded_too(train, tokenizer, monkeypatch):
    for name in ("qwen3_5", "bloom"):
        save_tiny(name, tokenizer, monkeypatch, name)
    variants = [["policy_model.name=qwen3_5"], ["policy_model.name=bloom", "lora.rank=2"]]
    common = [STEADY, *GRADIENTS, "max_generated_tokens=12", "n=3", "kl_coeff=0.1"]
    for shared, alone in on_two_ranks_and_alone(train, common, variants):
        assert_same_run(shared, alone)


def saves_from_its_own_folder(rank):
    group, layer = Ranks.of(torch.distributed.group.WORLD), torch.nn.Linear(3, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[1.0, 2, 3]]), torch.ones(1)
    fsdp.shard([layer], torch.device("cpu"), group)
    updater = Updater({"policy": layer}, torch.optim.AdamW)
    Checkpoints(Path(f"machine{rank}/checkpoints"), group).save(Progress(1, 0, ""), updater)


def test_a_rank_that_cannot_see_the_folder_sends_its_shards(train):
    launch.in_group(2, saves_from_its_own_folder)
    checkpoint.verify(last_checkpoint("machine0"))
    assert weights("machine0")["policy.weight"].tolist() == [[1, 2, 3]]
    assert not Path("machine1").exists()


def test_partial_rollouts_on_two_ranks_resume_with_the_same_bits(train):
    keys = ["partial_rollouts=true", "batch_size=3", "max_generated_tokens=24", "seed=1"]
    keys.append(f"stop_token_ids={list(range(100, 120))}")
    start(2, train, "grpo", *keys, "max_steps=5", "output_dir=whole").wait().require_success()
    start(2, train, "grpo", *keys, "max_steps=2").wait().require_success()
    start(2, train, "grpo", *keys, "max_steps=5", "resume_from_checkpoint=true").wait()
    assert history() == history("whole")
    torch.testing.assert_close(weights(), weights("whole"), atol=0, rtol=0)


def with_trained_adapters():
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
    model = tiny.hf("mixtral", vocab_size=tiny.BYTE_VOCAB, **tiny.SETTINGS["mixtral"], **settings)
    return tiny.with_peft_lora(model, target_modules=["q_proj", "o_proj"])


def sometimes(*, completion_ids):
    return [None if sum(ids) % 3 == 0 else -float(sum(ids) % 5) for ids in completion_ids]


def test_two_ranks_keep_the_reference_the_balance_and_unscored_samples_as_one_does(train, folder):
    keys = [f"policy_model={{_component_: {__name__}.with_trained_adapters}}", "~policy_model.name"]
    keys += [f"tokenizer.name={folder}", f"rewards=[{{_component_: {__name__}.sometimes}}]"]
    train("grpo", *keys, "output_dir=alone")
    start(2, train, "grpo", *keys, "max_steps=2").wait().require_success()
    start(3, train, "grpo", *keys, "resume_from_checkpoint=true").wait().require_success()
    assert history()[0]["kl"] == 0
    assert history()[0]["balancing_loss"] > 1
    assert_same_run("out", "alone")


def test_pipeline_stages_open_few_environments(train):
    keys = ["environment_factory=tests.rewards.test_failing_samples.Sandbox", "max_steps=2"]
    train("grpo", STEADY, *keys, "output_dir=alone")
    start(
        2, train, "grpo", *keys, "max_environments=4", "pipeline_stages=2"
    ).wait().require_success()
    assert_same_run("out", "alone")


def show_a_picture(turn):
    """Only some rows get one, and only the rank that decodes them has seen it."""
    if not turn.number and turn.tokens[-1] % 2:
        return [tiny_vision.user(tiny_vision.picture(turn.tokens[-1]))]


def test_ranks_give_one_ranks_gradients_when_only_some_have_images(train):
    for part in tiny_vision.build("gemma3"):
        part.save_pretrained("sees")
    tiny_vision.picture(0).save("a.png")
    rows = [{"prompt": [{"role": "user", "content": x}], "letters": "a"} for x in ("A", "B")]
    Path("data.jsonl").write_text(
        "\n".join(map(json.dumps, [rows[0] | {"image": "a.png"}, rows[1]]))
    )
    common = [STEADY, *GRADIENTS, "policy_model.name=sees", "batch_size=2", "n=3", "kl_coeff=0.1"]
    trained = ["train_vision_tower=true", "enable_activation_checkpointing=true"]
    replies = [f"environment={__name__}.show_a_picture", "max_generated_tokens=60"]
    variants = [[], trained, [*trained, *replies, "lora.rank=2", "max_tokens_per_pass=100"]]
    for shared, alone in on_two_ranks_and_alone(train, common, variants):
        ours, theirs = weights(shared, "optimizer"), weights(alone, "optimizer")
        assert any("vision" in name for name in ours) == (shared != "out0")
        for name, gradient in ours.items():  # a key's bias has none but for rounding
            expected = theirs.get(name, torch.zeros_like(gradient))
            assert (gradient - expected).norm() <= 1e-5 * expected.norm() + 1e-7, name
        assert theirs.keys() <= ours.keys()
        assert history(shared)[0]["grad_norm"] > 0.01
        assert history(shared)[0]["logprob_gap"] < 2e-4
