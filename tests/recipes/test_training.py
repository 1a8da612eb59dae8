"""What the two recipes compute."""

import copy
import re
import shutil
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import rollout
from rollout.algorithms import ppo
from rollout.trainer import experience
from rollout.trainer.export import Exporter
from tests import marks, oracle, tiny
from tests.recipes import toy
from tests.runs import SGD, assert_one_sgd_step, history, rewards, weights

LEARN = (
    rewards("wanted"),
    *("max_steps=50", "max_generated_tokens=4", "stop_token_ids=[]", "optimizer.lr=1e-2"),
    *("batch_size=6", "n=12", "ppo_batch_size=72", "kl_coeff=0.001", "save_every_n_steps=null"),
)
TRANSFORMERS, TORCHTUNE = (
    f"policy_model=rollout.hub.{x}_model" for x in ("transformers", "torchtune")
)


def has_learned():
    """Letters after one kind of prompt and digits after the other: 0.5 ignores the prompt."""
    curve = [row["reward"] for row in history()]
    assert curve[0] < 0.2
    return fmean(curve[-5:]) > 0.8


def value_model(folder):
    return f"value_model={{_component_: rollout.hub.value_model, name: {folder}}}"


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("ppo", ["engine.layout=packed"]),
        marks.slow("ppo", ["engine.layout=padded", TRANSFORMERS, "value"]),
        ("grpo", []),
        ("grpo", [TORCHTUNE, "dtype=bf16", "fp32_master_weights=true", "kl_coeff=0"]),
    ],
)
def test_a_tiny_model_learns_a_task(train, folder, recipe, keys):
    train(recipe, *LEARN, *(value_model(folder) if key == "value" else key for key in keys))
    assert has_learned()
    assert "dtype=bf16" in keys or max(row["logprob_gap"] for row in history()) < 2e-4


def test_it_does_not_with_the_advantages_sign_flipped(train, recipe, monkeypatch):
    module, name = (ppo, "gae") if recipe == "ppo" else (rollout.advantages, "_by_group")
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **options: -right(*args, **options))
    train(recipe, *LEARN)
    assert not has_learned()


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("grpo", ["dtype=bf16", "fp32_master_weights=true", "max_tokens_per_pass=30"]),
        ("grpo", ["dtype=bf16", TORCHTUNE, "lora.rank=2", "enable_activation_checkpointing=true"]),
        ("ppo", ["dtype=bf16", TRANSFORMERS, "lora.rank=2"]),
        ("ppo", [TRANSFORMERS, "value"]),
    ],
)
def test_with_batch_invariant_the_gap_is_zero_at_every_step(train, folder, recipe, keys):
    keys = [value_model(folder) if key == "value" else key for key in keys]
    moving = rewards("spy"), "optimizer.lr=1e-2", "max_steps=3", "kl_coeff=0.01"
    train(recipe, *moving, "engine.batch_invariant=true", *keys)
    assert [row["logprob_gap"] for row in history()] == [0, 0, 0]
    assert history()[0]["kl"] == 0, "the reference must use the same kernels"
    assert history()[-1]["kl"] != 0, "the policy must have moved"


def sampled(model, temperature):
    """Of each row of the first step: its reward, and the oracle's logprobs."""
    (seen,) = toy.SEEN
    return [
        (sum(ids) % 5, oracle.logprobs(model, prompt, ids, temperature))
        for prompt, ids in zip(seen["ids"], seen["tokens"], strict=True)
    ]


@pytest.mark.parametrize("normalisation", ["token", "sequence"])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_grpo_update_is_the_one_worked_out_row_by_row(train, normalisation, accumulation):
    keys = f"loss_normalisation={normalisation}", f"gradient_accumulation_steps={accumulation}"
    train("grpo", *SGD, *keys, rewards("spy"), "temperature=0.7", "n=4", "ppo_batch_size=null")
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    rows, losses = sampled(model, 0.7), []
    assert len({len(logprobs) for _, logprobs in rows}) > 2
    for index, (reward, logprobs) in enumerate(rows):
        group = torch.tensor([float(x) for x, _ in rows[index // 4 * 4 :][:4]])
        losses.append(-(reward - group.mean()) / (group.std() + 1e-4) * logprobs)
    loss = (
        torch.cat(losses) if normalisation == "token" else torch.stack([x.mean() for x in losses])
    )
    assert_one_sgd_step({"policy": model}, loss.mean())


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_ppo_update_is_the_one_worked_out_row_by_row(train, accumulation):
    (critic := tiny.scalar("sequence", tiny.BYTE_VOCAB)).save_pretrained("critic")
    keys = "gamma=0.9 lmbda=1 ppo_batch_size=null loss.value_coeff=0.3 forward_batch_size=3"
    keys += f" penalise_no_eos=true reward_penalty=-2 gradient_accumulation_steps={accumulation}"
    train("ppo", *SGD, *keys.split(), rewards("spy"), TRANSFORMERS, value_model("critic"))
    model, returns, values = tiny.llama(vocab=tiny.BYTE_VOCAB), [], []
    rows = sampled(model, 1)
    for prompt, ids in zip(toy.SEEN[0]["ids"], toy.SEEN[0]["tokens"], strict=True):
        reward = sum(ids) % 5 if 100 <= ids[-1] < 140 else -2
        returns += [reward * 0.9 ** (len(ids) - 1 - t) for t in range(len(ids))]
        values += [oracle.final_value(critic, prompt + ids[:t]) for t in range(len(ids))]
    assert -2 in returns
    errors = torch.tensor(returns) - torch.stack(values)
    advantages = ((errors - errors.mean()) / errors.std()).detach()
    loss = -advantages * torch.cat([logprobs for _, logprobs in rows]) + 0.15 * errors**2
    assert_one_sgd_step({"policy": model, "value": critic}, loss.mean())
    assert history()[0]["reward"] == pytest.approx(fmean(reward for reward, _ in rows))
    assert history()[0]["value_loss"] == pytest.approx(0.5 * errors.square().mean().item(), 1e-4)


@pytest.mark.parametrize(
    "key", ["gradient_accumulation_steps=3", "enable_activation_checkpointing=true"]
)
@pytest.mark.parametrize("library", [TRANSFORMERS, TORCHTUNE])
def test_saving_memory_changes_no_update(train, recipe, key, library):
    keys = *SGD, library, "optimizer.lr=0.01", "ppo_epochs=2", "kl_coeff=0.5"
    train(recipe, *keys, "output_dir=plain")
    train(recipe, *keys, key)
    torch.testing.assert_close(weights(), weights("plain"), atol=1e-5, rtol=1e-4)
    assert history() == [pytest.approx(row, abs=1e-4, rel=1e-3) for row in history("plain")]
    assert history()[0]["clip_fraction"] > 0


@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]])
@pytest.mark.parametrize("library", [TRANSFORMERS, TORCHTUNE])
def test_kl_is_from_the_first_weights_and_the_saved_policy_is_the_trained_one(
    train, recipe, library, lora, monkeypatch
):
    keys, kept, real = (
        (library, *lora, rewards("spy"), "optimizer.lr=2e-2", "n=8"),
        [],
        Exporter.export,
    )
    monkeypatch.setattr(Exporter, "export", lambda *x: (kept.append(copy.deepcopy(x[1])), real(*x)))
    train(recipe, *keys, "max_steps=2")
    trained = AutoModelForCausalLM.from_pretrained("out/policy")
    assert AutoTokenizer.from_pretrained("out/policy").encode("a") == [tiny.BOS, 64, tiny.EOS]
    prompts = tiny.prompts(5, 9)
    oracle.assert_matches(trained, prompts, rollout.generate(kept[0], prompts, max_new_tokens=9))
    assert all(("lora" in name) == bool(lora) for name in weights() if name.startswith("policy"))

    train(recipe, *keys, "max_steps=3", "resume_from_checkpoint=true")
    now, first = sampled(trained, 1), sampled(tiny.llama(vocab=tiny.BYTE_VOCAB), 1)
    kl = fmean((a - b).sum().item() for (_, a), (_, b) in zip(now, first, strict=True))
    assert abs(kl) > 0.05
    assert [history()[i]["kl"] for i in (0, 2)] == pytest.approx([0, kl], abs=1e-3)


@pytest.mark.parametrize("library", [TRANSFORMERS, TORCHTUNE])
def test_small_adapters_survive_their_merge_into_bf16_weights(train, library):
    train("grpo", library, "lora.rank=4", "dtype=bf16", "optimizer.lr=1e-5")
    saved = AutoModelForCausalLM.from_pretrained("out/policy").model.layers[0].self_attn.v_proj
    first = tiny.llama(vocab=tiny.BYTE_VOCAB).model.layers[0].self_attn.v_proj.weight.bfloat16()
    a, b = (x.float() for name, x in sorted(weights().items()) if re.search(r"\.0\..*v_proj", name))
    assert (saved.weight - first - 2 * b @ a).norm() < 0.01 * (2 * b @ a).norm()


@pytest.mark.parametrize("library", [TRANSFORMERS, TORCHTUNE])
def test_the_saved_policy_keeps_its_generation_config(train, folder, library):
    shutil.copytree(folder, "source")
    GenerationConfig(eos_token_id=[257, 5]).save_pretrained("source")
    train("grpo", library, "policy_model.name=source", "max_steps=1")
    assert GenerationConfig.from_pretrained("out/policy").eos_token_id == [257, 5, *range(100, 140)]


@pytest.mark.parametrize("keys", [[TRANSFORMERS], [TORCHTUNE], [TRANSFORMERS, "lora.rank=2"]])
def test_activation_checkpointing_keeps_fewer_activations(train, keys):
    kept = {False: [], True: []}
    for enabled, sizes in kept.items():
        count = lambda x, sizes=sizes: sizes.append(x.numel()) or x  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            key = f"enable_activation_checkpointing={enabled}"
            train("ppo", *keys, key, f"output_dir={enabled}", "max_steps=1")
    assert sum(kept[True]) < sum(kept[False]) / 2


@pytest.mark.slow
def test_the_kl_term_holds_the_policy_near_the_reference(train, recipe):
    found = []
    for weight in (1e-6, 5):
        train(
            recipe,
            *LEARN,
            "max_steps=20",
            "optimizer.lr=3e-3",
            f"kl_coeff={weight}",
            f"output_dir={weight}",
        )
        found.append(history(str(weight))[-1]["kl"])
    assert found[1] < found[0] / 3


def test_without_a_kl_term_no_reference_is_loaded_and_no_forward_repeats(train, monkeypatch):
    forwards, real = [], rollout.scoring.score._hidden_states
    monkeypatch.setattr("rollout.config.building.Reference", None)
    monkeypatch.setattr(
        "rollout.scoring.score._hidden_states",
        lambda *x, **options: forwards.append(len(x[1])) or real(*x, **options),
    )
    train("grpo", "kl_coeff=0", "max_steps=1")
    assert forwards == [4, 4]
    assert history()[0]["kl"] is None


def test_the_gap_shows_an_engine_that_disagrees_with_the_trainer(train, recipe, monkeypatch):
    real = experience.collect

    def drifting(*args, **options):
        out = real(*args, **options)
        return replace(out, logprobs=out.logprobs + 0.01 * out.response_mask)

    monkeypatch.setattr(experience, "collect", drifting)
    train(recipe, "temperature=0.6", "top_k=5")
    assert [row["logprob_gap"] for row in history()] == pytest.approx([0.01] * 4, abs=2e-4)


def test_dropout_is_off(train, recipe, tokenizer):
    tiny.llama(vocab=tiny.BYTE_VOCAB, dropout=0.5).save_pretrained("dropping")
    tokenizer.save_pretrained("dropping")
    train(
        recipe, TRANSFORMERS, "policy_model.name=dropping", "enable_activation_checkpointing=true"
    )
    assert max(row["logprob_gap"] for row in history()) < 2e-4


def test_steps_and_a_groups_samples_have_their_own_random_numbers(train, recipe):
    train(recipe, rewards("spy"), "dataset.limit=1", "optimizer.lr=0", "stop_token_ids=[]")
    assert len({tuple(ids) for seen in toy.SEEN for ids in seen["tokens"]}) == 4 * 8


def test_a_stop_token_in_the_last_slot_is_not_penalised(fit):
    seen, script = [], tiny.script([5, 5, 100], [5, 5, 5], [5, 100], [100])
    keys = {"logits_processors": [script], "max_generated_tokens": 3, "reward_penalty": -3}
    keys |= {"batch_size": 1, "n": 4, "max_steps": 1, "rewards": lambda completions: [1, 2, 3, 4]}
    keys["advantage"] = lambda *, rewards, groups: seen.append(rewards.tolist()) or rewards
    fit(**keys, penalise_no_eos=True, min_response_length=2)
    fit(**keys, output_dir="lenient")
    assert seen == [[1, -3, 3, -3], [1, 2, 3, 4]]


def test_the_schedule_spans_the_runs_updates(train, recipe):
    name = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
    train(recipe, f"lr_scheduler={name}", "lr_scheduler.num_warmup_steps=4", "optimizer.lr=0.01")
    assert [row["lr"] for row in history()] == pytest.approx([0, 0.005, 0.01, 0.005])


def test_num_steps_counts_samples(train, recipe):
    train(recipe, "max_steps=null", "num_steps=23")
    assert [row["step"] for row in history()] == [1, 2]


def test_the_kl_limit_stops_a_run_until_it_is_raised(train, recipe, capsys):
    keys = "optimizer.lr=1e-2", "max_steps=30", "max_kl=1"
    train(recipe, *keys)
    *before, last = stopped = history()
    assert max(row["kl"] for row in before) <= 1 < last["kl"]
    assert f"Stopped at step {last['step']}" in capsys.readouterr().out
    train(recipe, *keys, "resume_from_checkpoint=true")
    assert history() == stopped
    train(
        recipe, *keys, "resume_from_checkpoint=true", "max_kl=1000", f"max_steps={len(stopped) + 1}"
    )
    assert history()[:-1] == stopped


def test_drafts_and_guidance_leave_the_logprobs_the_trainers(train, recipe):
    draft = (
        "engine.draft={_component_: rollout.hub.transformers_model, name: '${policy_model.name}'}"
    )
    train(recipe, draft, "guidance_scale=1.2", "negative_prompts=No")
    assert all(row["acceptance_rate"] > 0.2 and row["logprob_gap"] < 2e-4 for row in history())
