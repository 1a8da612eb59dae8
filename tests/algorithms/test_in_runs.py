"""The algorithms of the grpo recipe, users' own, and distillation."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from rollout.recipes.grpo import ALGORITHMS
from safetensors.torch import load_file

import rollout
from tests import oracle, tiny
from tests.recipes import toy
from tests.runs import OWN, history, last_checkpoint, rewards, weights

# After one update from zero, this optimizer's momentum is the gradient.
GRADIENT = (
    "optimizer={_component_: torch.optim.SGD, momentum: 0.9, lr: 1e-3}",
    *("clip_grad_norm=null", "max_steps=1", "ppo_batch_size=null", "n=3", rewards("spy")),
)
NAMED = [[f"algorithm={name}"] for name in ALGORITHMS]
MASKED = "mask_truncated_completions=true"


def teacher(folder="teacher"):
    return f"teacher_model={{_component_: rollout.hub.transformers_model, name: {folder}}}"


@pytest.mark.parametrize("keys", [*NAMED, OWN, [*OWN, MASKED, "entropy_coef=0.1"]], ids=str)
def test_accumulation_changes_no_update(train, keys):
    train("grpo", *GRADIENT, *keys, "output_dir=whole")
    train("grpo", *GRADIENT, *keys, "gradient_accumulation_steps=3")
    ours, theirs = (
        load_file(last_checkpoint(x) / "optimizer.safetensors") for x in ("out", "whole")
    )
    assert history()[0]["grad_norm"] > 0.01
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 1e-5 * gradient.norm(), name
    assert history() == [pytest.approx(row, abs=1e-5, rel=1e-4) for row in history("whole")]


def test_a_users_loss_gets_its_arguments_and_logs_its_metrics(train):
    train("grpo", *GRADIENT, *OWN, "loss.beta=0.5", "loss_normalisation=sequence")
    (row,) = history()
    assert (row["beta"], row["tokens"]) == pytest.approx((0.5, row["response_length"]))
    assert row["logged/entropy"] == pytest.approx(row["entropy"], rel=0.1)


def test_a_run_with_a_users_loss_resumes_exactly(train):
    train("grpo", *OWN, "output_dir=whole")
    train("grpo", *OWN, "max_steps=2")
    assert "loss.beta" in train.fails("grpo", *OWN, "loss.beta=2", "resume_from_checkpoint=true")
    train("grpo", *OWN, "resume_from_checkpoint=true")
    torch.testing.assert_close(weights(), weights("whole"), atol=0, rtol=0)
    assert history(name="samples")[-8:] == history("whole", "samples")[-8:]


@pytest.mark.parametrize("keys", [*NAMED, OWN], ids=str)
def test_a_wholly_masked_batch_has_no_loss_and_no_gradient(train, keys, capsys):
    train("grpo", *keys, MASKED, "stop_token_ids=[]", "entropy_coef=0.1", "max_steps=1")
    assert (history()[0]["loss"], history()[0]["grad_norm"]) == (0, 0)
    assert "Step 1 has no signal" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "forwards"),
    [
        ([], [8]),
        (["ppo_batch_size=4"], [4] * 4),
        (["ppo_batch_size=4", "old_logprobs=sampler"], [4] * 2),
    ],
)
def test_the_trainers_old_logprobs_cost_a_forward_only_with_several_updates(
    train, keys, forwards, monkeypatch
):
    found, real = [], rollout.scoring.score._hidden_states
    monkeypatch.setattr(
        "rollout.scoring.score._hidden_states",
        lambda *x, **options: found.append(len(x[1])) or real(*x, **options),
    )
    train("grpo", "algorithm=gspo", "kl_coeff=0", "max_steps=1", "ppo_batch_size=null", *keys)
    assert found == forwards


@pytest.mark.parametrize(
    "keys", [["ppo_batch_size=null"], ["ppo_epochs=2", "max_tokens_per_pass=30"]]
)
def test_in_bf16_gspo_clips_nothing_until_the_policy_has_moved(train, keys):
    keys = "algorithm=gspo", "dtype=bf16", "max_steps=1", "optimizer.lr=0", "n=4", *keys
    train("grpo", *keys)
    train("grpo", *keys, "old_logprobs=sampler", "output_dir=sampler")
    assert history()[0]["clip_fraction"] == 0
    assert history("sampler")[0]["clip_fraction"] > 0.1
    assert 0 < history()[0]["logprob_gap_mean"] < history()[0]["logprob_gap"]


def test_an_algorithm_sets_defaults_and_the_run_names_those_overridden(train, capsys):
    train("grpo", "algorithm=gspo", "epsilon=0.1", "cispo_cap=3", "max_steps=1")
    printed, config = capsys.readouterr().out, yaml.safe_load(Path("out/config.yaml").read_text())
    assert "overrides defaults of gspo: epsilon is 0.1 (not 0.0003)\n" in printed
    assert "These keys have no effect here: cispo_cap\n" in printed
    assert (config["epsilon"], config["epsilon_high"]) == (0.1, 4e-4)
    assert config["loss"] == {"_component_": "rollout.losses.gspo"}
    train.command("grpo", ["--config", "out/config.yaml", "output_dir=again"])
    assert history("again") == history()
    train.command("grpo", ["--config", "out/config.yaml", "output_dir=other", "algorithm=grpo"])
    other = yaml.safe_load(Path("other/config.yaml").read_text())
    # The user's own value stays. Those that only came with gspo go with it.
    assert (other["epsilon"], other["epsilon_high"], other["loss"]) == (0.1, None, None)
    assert (other["loss_normalisation"], other["old_logprobs"]) == ("token", "sampler")


def test_a_key_that_an_earlier_release_lacked_must_keep_its_default_on_a_resume(train):
    train("grpo", "max_steps=1")
    file = Path("out/config.yaml")
    file.write_text(file.read_text().replace("entropy_coef: 0.0\n", ""))
    message = train.fails("grpo", "entropy_coef=0.5", "resume_from_checkpoint=true")
    assert "entropy_coef is 0.5, and was 0.0" in message
    train("grpo", "resume_from_checkpoint=true")


@pytest.mark.parametrize(
    "keys", [["rewards=null", "n=1", "batch_size=48"], ["n=12", "teacher_coeff=5"]]
)
@pytest.mark.slow
def test_distilling_lowers_the_held_out_kl(train, keys):
    tiny.randomize(model := tiny.hf("qwen2", vocab_size=tiny.BYTE_VOCAB), seed=3)
    model.save_pretrained("teacher")
    more = "max_steps=35 ppo_batch_size=null optimizer.lr=5e-3 kl_coeff=0 eval.holdout=2 eval.n=32"
    train("grpo", teacher(), rewards("spy"), "scale_advantages=true", *more.split(), *keys)
    before, after = (row["teacher_kl"] for row in history(name="eval"))
    assert after < 0.7 * before


def test_without_rewards_the_best_checkpoint_is_nearest_to_the_teacher(train, capsys):
    tiny.randomize(tiny.llama(vocab=tiny.BYTE_VOCAB), seed=3).save_pretrained("teacher")
    train("grpo", teacher(), "rewards=null", "keep_best=true", "eval.holdout=2", "max_steps=1")
    assert "best checkpoint by teacher_kl" in capsys.readouterr().out


def test_the_teachers_kl_is_from_its_own_forward(train):
    tiny.randomize(model := tiny.hf("qwen2", vocab_size=tiny.BYTE_VOCAB), seed=3)
    model.save_pretrained("teacher")
    train("grpo", teacher(), rewards("spy"), "max_steps=1", "temperature=0.8")
    policy, (seen,) = tiny.llama(vocab=tiny.BYTE_VOCAB), toy.SEEN
    gaps = [
        oracle.logprobs(policy, *row, 0.8) - oracle.logprobs(model, *row, 0.8)
        for row in zip(seen["ids"], seen["tokens"], strict=True)
    ]
    assert history()[0]["teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=2e-4)


def test_a_teacher_with_other_tokens_is_refused(train, folder):
    tiny.llama(vocab=100).save_pretrained("small")
    assert "teacher_model knows 100 tokens" in train.fails("grpo", teacher("small"))
    file = Path(shutil.copytree(folder, "other"), "tokenizer.json")
    file.write_text(file.read_text().replace('"a":', '"é!":'))
    assert "another tokenizer than the policy: id 64" in train.fails("grpo", teacher("other"))


def mean_loss(batch):
    return batch.logprobs.mean()


def constant_loss(batch):
    return batch.advantages


def loss_with_text(batch):
    return batch.logprobs, {"note": "text"}


def failing_loss(batch):
    return batch.nothing


def nan_advantage(*, rewards, groups):
    return rewards * torch.nan


def listed_advantage(*, rewards, groups):
    return rewards.tolist()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("algorithm=ppo", "algorithm must be one of grpo, dr_grpo"),
        ("algorithm=cispo epsilon_high=5", "Its cap is cispo_cap"),
        ("loss=HERE.mean_loss", "one loss per token, not their mean, and returned []"),
        ("loss=HERE.constant_loss", "the loss has no gradient"),
        ("loss=HERE.loss_with_text", "metric 'note' must be a number"),
        ("loss=HERE.failing_loss", "the loss raised AttributeError"),
        ("loss=HERE.nan_advantage", "is called as f(batch)"),
        ("loss=tests.recipes.toy.own_loss loss.bta=1", "Did you mean loss.beta?"),
        ("advantage=HERE.mean_loss", "is called as f(rewards=..., groups=...)"),
        ("advantage=HERE.nan_advantage", "the advantage is not finite"),
        ("advantage=HERE.listed_advantage", "and returned a list"),
        ("num_generations=4", "num_generations is TRL's. Here, use n."),
        ("actor_rollout_ref.rollout.n=4", "is verl's. Here, use n."),
        ("algorithm.adv_estimator=grpo", "is verl's. Here, use algorithm."),
    ],
)
def test_bad_input_is_named(train, keys, message):
    assert message in train.fails("grpo", *keys.replace("HERE", __name__).split())


@pytest.mark.parametrize("has_head", [True, False])
def test_a_critics_warm_up_runs_no_backward_pass_of_the_policy(fit, has_head):
    policy, gradients = tiny.llama(vocab=tiny.BYTE_VOCAB), []
    policy.model.norm.weight.register_hook(gradients.append)
    critic = {"value_model": None if has_head else tiny.scalar("sequence", vocab=tiny.BYTE_VOCAB)}
    keys = {"critic_warmup_steps": 1, "max_steps": 2, "ppo_epochs": 1, "ppo_batch_size": None}
    run = fit("ppo", policy_model=policy, **critic, **keys)
    assert run.metrics[0]["grad_norm"] > 0
    assert len(gradients) == 1
