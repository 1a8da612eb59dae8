"""``rollout.fit``, with live objects."""

import copy
import csv
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import rollout
from tests import oracle, tiny
from tests.distributed import launch
from tests.recipes import toy
from tests.runs import history, rewards, weights


def test_it_trains_the_model_in_place_as_the_command_does(fit, train, recipe):
    train(recipe, rewards("spy"), "policy_model=rollout.hub.transformers_model")
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    run = fit(recipe, policy_model=model, rewards=[toy.spy], dataset=Dataset.from_list(fit.rows))
    assert history("fitted") == history()
    assert [row["loss"] for row in run.metrics] == [row["loss"] for row in history()]
    assert run.policy is model
    for name, weight in model.named_parameters("policy"):
        assert torch.equal(weight, weights()[name])


def test_a_model_with_adapters_stays_as_it_was_trained(fit, folder):
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model = tiny.with_peft_lora(base)
    dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
    fit(policy_model=model)
    assert {name: weight.dtype for name, weight in model.named_parameters()} == dtypes
    out = rollout.generate(model.float(), prompts := tiny.prompts(5, 9), max_new_tokens=5)
    oracle.assert_matches(AutoModelForCausalLM.from_pretrained("fitted/policy"), prompts, out)
    assert len(fit(policy_model=model, output_dir="more").metrics) == 4


def test_it_resumes_with_the_same_objects_and_a_command_asks_for_them(fit, train, capsys):
    fit(output_dir="whole")
    fit(max_steps=2)
    run = fit(resume_from_checkpoint=True)
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    torch.testing.assert_close(weights("fitted"), weights("whole"), atol=0, rtol=0)
    with pytest.raises(SystemExit):
        train.command("grpo", ["--config", "fitted/config.yaml", "output_dir=again"])
    assert "was a Python object that rollout.fit was given" in capsys.readouterr().err


class Scaled:
    def __init__(self, scale):
        self.scale, self.calls = scale, 0

    def __call__(self, batch):
        self.calls += 1
        return -self.scale * batch.advantages * batch.logprobs


def test_every_kind_of_component_may_be_an_object(fit):
    model, loss, seen = tiny.llama(vocab=tiny.BYTE_VOCAB), Scaled(2), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def reward(*, prompts, completions, notes):
        notes.add(len(completions))
        seen.extend(prompts)
        return [len(text) for text in completions]

    run = fit(
        policy_model=model,
        teacher_model=tiny.randomize(copy.deepcopy(model), seed=2),
        engine={"draft": copy.deepcopy(model)},
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        loss=loss,
        advantage=lambda *, rewards, groups: rewards - rewards.mean(),
        rewards=[{"_component_": reward, "name": "size", "weight": 2, "notes": (notes := set())}],
        dataset=["${not} a key", "???", "007"],
        eval={"source": [{"prompt": "Held out"}], "n": 2},
        environment=lambda turn: None,
    )
    assert [row["lr"] for row in run.metrics] == [0.1, 0.05, 0.025, 0.0125]
    assert (loss.calls, notes) == (8, {2, 8})
    assert set(seen) == {"${not} a key", "???", "007", "Held out"}
    assert run.metrics[0]["reward"] == 2 * run.metrics[0]["reward/size"]
    assert run.metrics[0]["teacher_kl"] > 0
    assert [row["step"] for row in run.evaluations] == [0, 4]


def test_it_needs_no_config_and_the_tokenizer_may_follow_the_model(train, folder, tokenizer):
    keys = {
        "dataset": ["a", "b"],
        "rewards": toy.is_even,
        "max_steps": 1,
        "max_generated_tokens": 3,
    }
    optimizer = {"_component_": torch.optim.AdamW, "lr": 1e-3}
    model = AutoModelForCausalLM.from_pretrained(folder)
    alone = {"tokenizer": tokenizer, "optimizer": optimizer, "batch_size": 2, "output_dir": "one"}
    assert len(rollout.fit("grpo", policy_model=model, **keys, **alone).metrics) == 1
    run = rollout.fit("grpo", "smollm2/grpo", policy_model=model, **keys, output_dir="two")
    assert f"name: {folder}" in (run.output_dir / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"recipe": "dpo"}, "recipe must be one of grpo, ppo"),
        ({"num_generations": 4}, "num_generations is TRL's. Here, use n."),
        ({"reward_funcs": [toy.spy]}, "reward_funcs is TRL's. Here, use rewards."),
        ({"dtype": "bf16"}, "policy_model is in fp32"),
        (
            {"dataset": [{"prompt": "a"}, {"text": "b"}]},
            "dataset.source, row 2: there is no single",
        ),
        ({"dataset": {"prompt": ["a"]}}, "Dataset.from_dict"),
        ({"dataset": 5}, "config key dataset"),
        ({"optimizer": "adamw_torch"}, "cannot import adamw_torch"),
        ({"rewards": [tiny.scalar("sequence", 20)]}, "rollout.rewards.classifier"),
        ({"rewards": ["rw/score.py"]}, "as in rw.score.FUNCTION"),
        ({"rewards": ["org/model"]}, "rollout.rewards.classifier"),
        ({"lora": LoraConfig()}, "get_peft_model"),
        ({"dataset": []}, "holds no prompts"),
        ({"seed": object()}, "seed cannot be a object"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "optimizer lacks some of the weights"),
    ],
)
def test_bad_input_raises(fit, keys, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**keys)


@pytest.mark.filterwarnings("error:Input and output embeddings")
def test_without_a_config_it_finds_the_tokenizer_and_uses_adamw(train, tokenizer):
    tiny.hf("llama", vocab_size=tiny.BYTE_VOCAB, tie_word_embeddings=True).save_pretrained("tied")
    tokenizer.save_pretrained("tied")
    keys = {"dataset": ["Hi"], "rewards": [toy.spy], "max_steps": 1, "max_generated_tokens": 2}
    keys |= {"optimizer": {"lr": 1e-3}, "lora": {"rank": 2}}
    with pytest.raises(ValueError, match="config key batch_size: it is missing"):
        rollout.fit("grpo", policy_model="tied", **keys)
    for index, model in enumerate(["tied", AutoModelForCausalLM.from_pretrained("tied")]):
        rollout.fit("grpo", policy_model=model, batch_size=1, output_dir=f"out{index}", **keys)
        assert any("exp_avg_sq" in name for name in weights(f"out{index}", "optimizer"))


def test_gradients_that_a_model_already_has_are_dropped(fit):
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    oracle.logits(model, [1, 2]).sum().backward()
    fit(policy_model=model, max_steps=1)
    fit(max_steps=1, output_dir="fresh")
    assert history("fitted") == history("fresh")


@pytest.mark.parametrize("library", ["transformers", "torchtune"])
def test_the_runs_policy_is_the_trained_one_when_the_config_names_it(fit, folder, library):
    node = {"_component_": f"rollout.hub.{library}_model", "name": folder}
    run = fit(policy_model=node, lora={"rank": 4}, optimizer={"lr": 1e-2})
    assert any("lora" in name for name, _ in run.policy.named_parameters())
    out = rollout.generate(run.policy, prompts := tiny.prompts(5, 9), max_new_tokens=5)
    oracle.assert_matches(AutoModelForCausalLM.from_pretrained("fitted/policy"), prompts, out)


def test_a_model_that_got_adapters_must_come_back_in_its_wrapper(fit):
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    run = fit(policy_model=model, lora={"rank": 4}, max_steps=1)
    with pytest.raises(ValueError, match="pass that run's policy"):
        fit(policy_model=model, lora={"rank": 4}, output_dir="again")
    assert len(fit(policy_model=run.policy, max_steps=1, output_dir="again").metrics) == 1


def test_names_may_be_text_and_a_callable_gets_the_keys_that_it_names(fit, folder):
    def loss(batch, *, epsilon=1, epsilon_high=1):
        return rollout.losses.gspo(batch)[0], {"low": epsilon, "high": epsilon_high, "shared": 1}

    def reward(*, completions, log_metric):
        log_metric("shared", 7)
        return list(map(len, completions))

    run = fit(
        policy_model=str(folder),
        tokenizer=folder,
        advantage="rollout.advantages.rloo",
        algorithm="gspo",
        loss=partial(loss, epsilon_high=0.5),
        rewards=[reward, "tests.recipes.toy.is_even"],
        dtype=torch.float32,
        device=torch.device("cpu"),
        max_steps=1,
    )
    found = [run.metrics[0][key] for key in ("low", "high", "shared", "loss/shared")]
    assert found == pytest.approx([3e-4, 0.5, 7, 1])


WANDB = "torchtune.training.metric_logging.WandBLogger"


def test_a_wandb_run_that_the_caller_opened_stays_open(fit):
    import wandb

    with wandb.init(dir=".") as run:
        for folder in ("first", "second"):
            fit(metric_logger={"_component_": WANDB}, max_steps=1, output_dir=folder)
        gc.collect()
        assert wandb.run is run


def test_the_generators_and_settings_are_as_they_were(fit):
    def state():
        numbers = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return numbers, csv.field_size_limit(), torch.are_deterministic_algorithms_enabled()

    Path("rows.csv").write_text("prompt\na\nb\n")
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    csv.field_size_limit(1000)
    before = state()
    keys = {"dataset": "rows.csv", "cudnn_deterministic_mode": "warn", "max_steps": 1}
    fit(policy_model=model, **keys)
    assert state() == before


def fit_and_free():
    rollout.fit(
        "grpo",
        policy_model=tiny.llama(vocab=tiny.BYTE_VOCAB),
        tokenizer=tiny.byte_tokenizer(),
        dataset=["a"],
        rewards=[lambda *, completions: [len(text) for text in completions]],
        **{"optimizer": {"lr": 1e-3}, "batch_size": 1, "max_generated_tokens": 2, "max_steps": 1},
    )
    before = psutil.Process().memory_info().rss
    torch.ones(50_000_000)
    assert psutil.Process().memory_info().rss - before < 50e6


@pytest.mark.slow
def test_freed_memory_goes_back_to_the_system_afterwards(train):
    launch.Ranks(1, fit_and_free).wait().require_success()


@pytest.mark.slow
def test_math_answer_works_off_the_main_thread(fit):
    rows = [{"prompt": "a", "answer": "\\frac{1}{7}"}]
    reward = rollout.rewards.math_answer()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(fit, dataset=rows, rewards=[reward], max_steps=1).result()
        texts = {"completions": ["\\boxed{2/14}", "\\boxed{1}"], "answer": ["1/7"] * 2}
        assert pool.submit(reward, **texts).result() == [1, 0]
    assert run.metrics[0]["reward"] == 0
