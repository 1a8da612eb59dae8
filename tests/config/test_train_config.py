"""What the training recipes accept, refuse and report."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rollout.recipes import grpo, ppo
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout.config import components
from rollout.config.reading import load_config
from rollout.models.torchtune.shadow import TorchtuneShadow
from tests import oracle, tiny
from tests.recipes import mistral, toy
from tests.runs import history, rewards, wandb_records, weights

EXACT = "rewards=[{_component_: rollout.rewards.exact_answer}]"


@pytest.mark.slow
def test_torchtunes_mistral_config_runs_as_it_is(train):
    """Only sizes, paths, the device and the optimizer are overridden."""
    policy, keys = mistral.tiny_keys()
    command = [Path(sys.executable).with_name("tune"), "run", "rollout/recipes/ppo"]
    command += ["--config", mistral.NAME, *keys]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr

    (notice,) = (line for line in done.stdout.splitlines() if "no effect" in line)
    assert "optimizer_in_bwd, enable_kv_cache" in notice
    assert [row["step"] for row in history()] == [1, 2, 3]
    assert all(row["reward"] == row["reward/reward_model"] != 0 for row in history())
    assert {name.partition(".")[0] for name in weights()} == {"policy", "value"}
    trained = AutoModelForCausalLM.from_pretrained("out/policy")
    assert torch.equal(trained.lm_head.weight, weights()["policy.output.weight"].bfloat16())
    assert not torch.equal(trained.lm_head.weight, policy.lm_head.weight.bfloat16())
    assert len(AutoTokenizer.from_pretrained("out/policy")) == 300


def test_every_key_of_that_config_is_known_without_overrides():
    overrides = ["device=cpu", "optimizer=torch.optim.AdamW"]
    cfg = load_config(ppo.Config, str(mistral.CONFIG), overrides)
    assert (cfg.training.max_steps, cfg.collecting.min_response_length) == (78, 18)
    assert cfg.sampling.min_new_tokens == 0


def own_checkpointer(path, output_dir=None): ...


@pytest.mark.parametrize(("path", "is_other"), [("sft", False), ("base", True)])
def test_the_reference_is_the_policy_only_if_its_checkpointer_reads_the_same(path, is_other):
    own = f"_component_: {__name__}.own_checkpointer"
    keys = [f"checkpointer={{{own}, path: sft, output_dir: out}}"]
    keys += [f"ref_policy_checkpointer={{{own}, path: {path}}}"]
    assert bool(load_config(grpo.Config, "smollm2/grpo", keys).other_reference) == is_other


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama3_2/grpo", 1.2), ("llama3_2/ppo", 3.3), ("qwen2_5/grpo", 1.5), ("qwen2_5/ppo", 1.5)],
)
def test_the_gpu_configs_build_on_the_meta_device(name, billions):
    cfg = load_config((ppo if "ppo" in name else grpo).Config, name, ["device=cpu"])
    with torch.device("meta"):
        model = components.build("policy_model", cfg.policy_model)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 1) == billions
    assert TorchtuneShadow(model, for_training=True, scalar=False).context > cfg.max_new_tokens
    optimizer = components.build("optimizer", cfg.optimizer, params=model.parameters())
    components.build("lr_scheduler", cfg.lr_scheduler, optimizer=optimizer, num_training_steps=9)


@pytest.mark.parametrize("dora", [False, True])
def test_a_torchtune_lora_builder_trains_from_a_base_checkpoint(train, tokenizer, dora):
    base = tiny.hf("qwen2", vocab_size=tiny.BYTE_VOCAB, rms_norm_eps=1e-5, tie_word_embeddings=True)
    base.bfloat16().save_pretrained("base")
    sizes = "num_layers: 2, num_heads: 4, num_kv_heads: 2, embed_dim: 32, intermediate_dim: 64"
    train(
        "grpo",
        "~policy_model",
        f"policy_model={{_component_: torchtune.models.qwen2.lora_qwen2, {sizes}, vocab_size: 258, "
        f"max_seq_len: 128, rope_base: 10000, tie_word_embeddings: true, use_dora: {dora}, "
        "lora_attn_modules: [q_proj, v_proj], lora_rank: 2, lora_alpha: 6}",
        "checkpointer={_component_: torchtune.training.FullModelHFCheckpointer, checkpoint_dir: "
        "base, checkpoint_files: [model.safetensors], model_type: QWEN2}",
        f"tokenizer.name={train.folder}",
    )
    assert history()[0]["kl"] == pytest.approx(0, abs=1e-4)
    assert all("lora" in name or "magnitude" in name for name in weights())
    trained = AutoModelForCausalLM.from_pretrained("out/policy")
    assert trained.dtype == torch.float32
    change = oracle.logits(trained, [1, 2, 3]) - oracle.logits(base.float(), [1, 2, 3])
    assert 0.03 < change.abs().max() < 1


def test_a_torchtune_dataset_gives_its_own_tokens(train, tokenizer):
    node = "{_component_: torchtune.datasets.text_completion_dataset, source: json, "
    node += "data_files: data.jsonl, column: prompt, add_eos: false}"
    keys = rewards("spy"), "shuffle=false", "batch_size=7", "n=1", "max_steps=1"
    train("ppo", "~dataset", f"dataset=[{node}, {node}]", *keys)
    assert toy.SEEN[0]["prompts"][::6] == ["a word?"] * 2
    assert toy.SEEN[0]["ids"][0] == tokenizer.encode("a word?")[:-1]


def test_held_out_prompts_are_evaluated_and_never_trained_on(train, recipe):
    train(recipe, rewards("spy"), "eval.holdout=0.4", "eval.every_n_steps=3")
    held = {"a</s>b a word?", "a</s>b a number:"}
    kinds = [set(seen["prompts"]) == held for seen in toy.SEEN]
    assert kinds == [True, False, False, False, True, False, True]
    assert not any(held & set(seen["prompts"]) for seen in toy.SEEN if set(seen["prompts"]) != held)
    assert [row["step"] for row in history(name="eval")] == [0, 3, 4]
    with_evaluation = history()
    train(recipe, rewards("spy"), "dataset.limit=4", "output_dir=plain")
    assert history("plain") == with_evaluation


def test_rewards_are_weighted_and_logged_by_name(train):
    tiny.scalar("sequence", tiny.BYTE_VOCAB).save_pretrained("judge")
    model = "{_component_: rollout.hub.value_model, name: judge}"
    train(
        "grpo",
        "rewards=[{_component_: tests.recipes.toy.noisy, name: $a$, weight: 2}, "
        f"{{_component_: rollout.rewards.reward_model, weight: -0.5, model: {model}}}]",
    )
    for row in history():
        assert row["reward"] == pytest.approx(
            2 * row["reward/$a$"] - row["reward/reward_model"] / 2
        )


def test_a_spreadsheets_columns_reach_the_reward(train):
    Path("sheet.csv").write_bytes("\ufeffPrompt; Letters ;id;\r\nOne;ab;007;\r\n".encode())
    train("grpo", rewards("wanted", "spy"), "dataset.source=sheet.csv", "max_steps=1")
    columns = {key: x[0] for key, x in toy.SEEN[0].items() if key not in ("ids", "tokens")}
    assert columns == {"prompts": "One", "letters": "ab", "id": "007"}


@pytest.mark.draws_curves
def test_a_run_can_be_watched_in_wandb(train, recipe, capsys):
    logger = "torchtune.training.metric_logging.WandBLogger"
    train(recipe, f"metric_logger={logger}", "metric_logger.mode=offline", "eval.holdout=1")
    (path,) = Path("out/logs").glob("wandb/offline-run-*/*.wandb")
    logged = {}
    for record in wandb_records(path):
        for item in record.history.item:
            logged.setdefault(item.nested_key[0], []).append(json.loads(item.value_json))
    rows = list(map(json.loads, Path("out/metrics.jsonl").read_text().splitlines()))
    phases = [f"{phase}_seconds" for phase in ("generate", "reward", "score", "update")]
    names = (
        "reward reward/noisy kl entropy clip_fraction response_length stop_rate logprob_gap loss"
    )
    for key in (*names.split(), *phases, "seconds", "tokens_per_second"):
        assert logged[key] == [row[key] for row in rows]
    for row in rows:  # real tokens, of rows that stop at different lengths
        assert row["tokens_per_second"] * row["seconds"] == pytest.approx(
            8 * row["response_length"]
        )
    assert min(row["response_length"] for row in rows) < 5
    assert len(logged["eval/reward"]) == 2
    table = json.loads(next(path.parent.glob("files/media/table/samples*.json")).read_text())
    assert (table["columns"][:3], len(table["data"])) == (["prompt", "completion", "reward"], 8)
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    assert "4/4" in capsys.readouterr().err


@pytest.mark.slow
def test_the_profiler_writes_a_trace(train):
    keys = [
        f"profiler.{key}=1" for key in ("wait_steps", "warmup_steps", "active_steps", "num_cycles")
    ]
    train("grpo", "profiler={enabled: true, cuda: false, xpu: false}", *keys)
    assert list(Path("out/profile").rglob("*trace.json*"))


@pytest.mark.parametrize(
    ("recipe", "keys", "message"),
    [
        ("ppo", ["kl_coefff=1"], "Did you mean kl_coeff?"),
        ("ppo", ["loss.epsilom=1"], "Did you mean loss.epsilon?"),
        ("grpo", ["eval.hold_out=1"], "Did you mean eval.holdout?"),
        ("grpo", ["rewards.0.wieght=1"], "Did you mean rewards.0.weight?"),
        ("grpo", [rewards("wanted"), "rewards.0.wieght=1"], "Did you mean rewards.0.weight?"),
        ("grpo", [rewards("wanted"), "rewards.0.letters=a"], "both the config and a column"),
        ("grpo", ["rewards.0.weight=much"], "rewards.0.weight must be a number"),
        ("grpo", ["rewards.0=nowhere.f"], "rewards.0._component_: cannot import nowhere.f"),
        ("grpo", ["rewards=nowhere.f"], "rewards must be a list"),
        ("grpo", ["~rewards.0"], "rewards is empty"),
        ("grpo", [rewards("spy", "spy")], "two rewards are named spy"),
        ("grpo", ["lr=1"], "Did you mean optimizer.lr?"),
        ("grpo", ["lora.r=1"], "Did you mean lora.rank?"),
        ("ppo", ["epsilon=1"], "Did you mean loss.epsilon?"),
        ("ppo", ["loss.epsilon=abc"], "loss.epsilon must be a number"),
        ("ppo", ["optimizer.lr=abc"], "optimizer.lr must be a number"),
        ("ppo", ["rewards.0=broken.f"], "importing broken.f raised NameError"),
        ("ppo", ["rewards.0=singular.f"], "must take an argument named completions"),
        ("ppo", ["dataset.source=answered.json"], "item 1: the chat ends with the assistant"),
        ("ppo", [EXACT, "dataset.source=comma.csv"], "0,5 may have a decimal comma"),
        ("grpo", ["n=1"], "n must be at least 2"),
        ("grpo", ["loss_normalisation=row"], "must be one of token, sequence"),
        ("grpo", ["kl_coeff=0", "max_kl=1"], "max_kl needs a reference"),
        ("grpo", ["kl_coeff=.nan"], "kl_coeff must be a finite number"),
        ("grpo", ["optimizer.lr=-1"], "optimizer (torch.optim.AdamW): Invalid learning rate"),
        ("ppo", ["temperature=0"], "temperature must be above 0"),
        ("ppo", ["lmbda=1.5"], "lmbda must be at least 0 and at most 1"),
        ("ppo", ["batch_size=0"], "batch_size must be at least 1"),
        ("ppo", ["num_steps=7"], "num_steps counts samples"),
        ("ppo", ["max_steps=null"], "set max_steps"),
        ("ppo", ["min_response_length=7"], "every sample would be penalised"),
        ("ppo", ["dtype=fp16"], "train in bf16 or fp32"),
        ("ppo", ["eval.holdout=6"], "leaves none of the 6 prompts"),
        ("ppo", ["eval.split=test"], "a file has no splits"),
        ("ppo", [EXACT], "data.jsonl, line 1: for the reward exact_answer, there is no column"),
        (
            "ppo",
            [EXACT, "dataset.source=gaps.csv"],
            "gaps.csv, line 3: for the reward exact_answer",
        ),
        ("ppo", [rewards("wanted"), "dataset.source=gaps.csv"], "no column 'letters'"),
    ],
)
def test_bad_input_is_refused_before_the_policy_loads(train, recipe, keys, message, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    Path("broken.py").write_text("nothing")
    Path("singular.py").write_text("def f(prompts, completion): ...")
    Path("answered.json").write_text('[{"prompt": [{"role": "assistant", "content": "4"}]}]')
    Path("comma.csv").write_text("prompt;answer\nHalf?;0,5\n")
    Path("gaps.csv").write_text("prompt,answer\nOne,1\nTwo,\n")
    assert message in train.fails(
        recipe, "policy_model.name=absent", f"tokenizer.name={train.folder}", *keys
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["dataset.source=long.txt"], "long.txt, line 2: the prompt has 201 tokens"),
        (["lora.rank=2", "lora.modules=[query]"], "lora.modules: query is not one of k_proj,"),
        (
            ["value_model={_component_: rollout.hub.value_model, name: small}"],
            "value_model knows 101",
        ),
        (
            ["value_model=rollout.hub.torchtune_model", "value_model.name=small"],
            "value_model: a value or reward model has one output",
        ),
    ],
)
def test_what_does_not_fit_the_model_is_refused_before_the_first_step(train, keys, message):
    Path("long.txt").write_text("short\n" + "x" * 200)
    tiny.llama().save_pretrained("small")
    assert message in train.fails("ppo", *keys)
    assert not os.path.getsize("out/metrics.jsonl")
    train("ppo", "max_steps=1")  # the folder is still free
