"""The reference is the policy as the run got it, and a checkpoint knows the weights it needs."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rollout.config.command import main
from tests import tiny
from tests.runs import history, last_checkpoint, weights

pytestmark = pytest.mark.filterwarnings("ignore:Found an incompatible version of torchao")
FIXTURES = Path(__file__).parents[1] / "fixtures"


def llama(seed=0):
    return tiny.randomize(tiny.llama(vocab=tiny.BYTE_VOCAB), seed)


def in_bf16():
    return tiny.in_dtype(tiny.llama(vocab=tiny.BYTE_VOCAB, width=192), torch.bfloat16)


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("grpo", {"ppo_batch_size": None, "ppo_epochs": 1}),
        ("grpo", {"max_tokens_per_pass": 30, "enable_activation_checkpointing": True}),
        ("grpo", {"partial_rollouts": True, "lora": {"rank": 2}}),
        ("ppo", {"value_lr": 0, "forward_batch_size": 3}),
    ],
)
def test_an_unchanged_bf16_policy_has_no_kl(fit, recipe, keys):
    keys |= {"optimizer": {"lr": 0}, "kl_coeff": 0.04, "max_kl": 1e-9, "eval": {"holdout": 2}}
    run = fit(recipe, policy_model=in_bf16(), max_steps=2, **keys)
    assert [row["kl"] for row in run.metrics + run.evaluations] == [0] * 4
    assert run.metrics[0]["logprob_gap"] > 1e-3


def test_a_teacher_that_equals_the_policy_teaches_nothing(fit):
    keys = {"rewards": [], "kl_coeff": 0, "max_kl": None, "max_steps": 1}
    (row,) = fit(policy_model=in_bf16(), teacher_model=in_bf16(), **keys).metrics
    assert row["teacher_kl"] == row["grad_norm"] == 0


def test_a_resume_refuses_the_model_that_the_run_has_trained(fit):
    model = fit(policy_model=llama(), max_steps=2).policy
    with pytest.raises(ValueError, match="the reference's weights are not those that its run"):
        fit(policy_model=model, resume_from_checkpoint=True)


@pytest.mark.parametrize("kind", ["no reference", "trained adapters", "other random adapters"])
def test_a_resume_goes_on_where_the_checkpoint_has_all_that_it_needs(fit, kind):
    def policy(seed):
        base = llama()
        torch.manual_seed(seed)
        return base if kind == "no reference" else get_peft_model(base, LoraConfig(r=2))

    keys = {"kl_coeff": 0, "max_kl": None} if kind == "no reference" else {"kl_coeff": 0.5}
    fit(policy_model=policy(0), output_dir="whole", **keys)
    trained = fit(policy_model=policy(0), max_steps=2, **keys).policy
    again = policy(1) if kind == "other random adapters" else trained
    fit(policy_model=again, resume_from_checkpoint=True, **keys)
    assert history("fitted") == history("whole")
    torch.testing.assert_close(weights("fitted"), weights("whole"), atol=0, rtol=0)


@pytest.mark.parametrize("change", ["one number", "the order of rows"])
def test_adapters_are_neither_resumed_nor_exported_on_another_base(train, folder, capsys, change):
    shutil.copytree(folder, "base")
    keys = ["policy_model=rollout.hub.transformers_model", "policy_model.name=base", "lora.rank=2"]
    train("grpo", *keys, "max_steps=2")
    other = AutoModelForCausalLM.from_pretrained(folder)
    weight = other.model.layers[1].mlp.up_proj.weight.data
    if change == "one number":
        weight[3, 5] += 1e-3
    else:
        weight.copy_(weight.flip(0))
    other.save_pretrained("base")
    message = "the frozen weights of policy_model are not those"
    assert message in train.fails("grpo", *keys, "resume_from_checkpoint=true")
    with pytest.raises(SystemExit):
        main(["export", "out", "exported"])
    assert message in capsys.readouterr().err


def test_adapters_of_a_bf16_run_are_exported_in_another_dtype(train):
    train("grpo", "policy_model=rollout.hub.transformers_model", "lora.rank=2", "dtype=bf16")
    main(["export", "out", "exported", "dtype=fp32"])
    assert AutoModelForCausalLM.from_pretrained("exported").dtype == torch.float32


def test_a_resume_refuses_to_leave_other_prompts_out(fit, capsys):
    keys = {"dataset": [f"p{x}" for x in range(9)], "eval": {"source": "held.txt"}}
    Path("held.txt").write_text("p0\np1\n")
    fit(max_steps=1, **keys)
    Path("held.txt").write_text("p0\n")
    with pytest.raises(ValueError, match="other prompts are now held out"):
        fit(resume_from_checkpoint=True, **keys)
    fit(resume_from_checkpoint=last_checkpoint("fitted"), output_dir="new", **keys)
    assert "in a new order" in capsys.readouterr().out


def test_a_resume_refuses_another_teacher(fit):
    fit(teacher_model=llama(1), max_steps=1)
    with pytest.raises(ValueError, match="the teacher's weights are not those"):
        fit(teacher_model=llama(2), resume_from_checkpoint=True)


def test_a_callers_optimizer_adds_up_small_updates_too(fit):
    model = in_bf16()
    first, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), lr=1e-6)
    fit(policy_model=model, optimizer=optimizer, lr_scheduler=None, max_steps=2)
    name = "model.layers.0.mlp.up_proj.weight"
    assert (weights("fitted")[f"policy.{name}"] != first.get_parameter(name)).float().mean() > 0.9
    assert optimizer.param_groups[0]["params"][0] is next(model.parameters())
    assert optimizer.state[next(model.parameters())]["exp_avg"].dtype == torch.bfloat16


def test_a_new_folder_may_turn_the_fp32_copies_on(train):
    train("grpo", "dtype=bf16", "fp32_master_weights=false", "max_steps=1")
    start = f"resume_from_checkpoint={last_checkpoint()}"
    train("grpo", "dtype=bf16", "fp32_master_weights=true", "max_steps=2", start, "output_dir=new")
    assert {x.dtype for x in weights("new", "optimizer").values()} == {torch.float32}


@pytest.mark.parametrize("damage", ["sha256", "weights.safetensors"])
def test_a_checkpoint_that_has_lost_a_checksum_is_refused(train, damage):
    train("grpo", "max_steps=1")
    path = last_checkpoint() / "state.json"
    state = json.loads(path.read_text())
    (state if damage in state else state["sha256"]).pop(damage)
    path.write_text(json.dumps(state))
    assert "is damaged (it has no checksum" in train.fails("grpo", "resume_from_checkpoint=true")


def test_a_resume_that_leaves_keep_best_out_keeps_the_best(train):
    keys = ["eval.holdout=2", "eval.every_n_steps=1", "keep_checkpoints=1", "optimizer.lr=0"]
    keys += ["rewards=[{_component_: tests.recipes.toy.falling}]"]
    train("grpo", *keys, "keep_best=reward", "max_steps=2")
    kept = {path.name for path in Path("out/checkpoints").iterdir()}
    train("grpo", *keys, "resume_from_checkpoint=true")
    assert {x.name for x in Path("out/checkpoints").iterdir()} == {min(kept), "step_000004"}


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_run_resumes_with_its_own_keys_and_prompts(train, tokenizer, version):
    """Each is one step of LoRA on a bf16 GPT-OSS. Its prompts are read in another way in each."""
    shutil.copytree(FIXTURES / f"run-v{version}", ".", dirs_exist_ok=True)
    tokenizer.save_pretrained("model")
    before = history()
    train.command("grpo", ["--config", "run.yaml", "max_steps=2", "resume_from_checkpoint=true"])
    assert [history()[0], history()[1]["step"]] == [*before, 2]
    saved = Path("out/config.yaml").read_text()
    assert f"fp32_master_weights: {str(version == 3).lower()}" in saved
    assert ("Left 1 prompts out of training" in train.capsys.readouterr().out) == (version == 3)
    assert any(x.any() for name, x in weights().items() if "experts.lora_B" in name)
