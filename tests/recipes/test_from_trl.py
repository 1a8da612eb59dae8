"""The folders that TRL's trainers save with LoRA."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import rollout
from rollout import hub
from rollout.config.command import main
from tests import marks, oracle, tiny
from tests.distributed import launch
from tests.recipes import toy
from tests.runs import assert_same_run, history, lines, weights

pytestmark = pytest.mark.filterwarnings("ignore:Found an incompatible version of torchao")


@pytest.fixture(scope="module")
def trl(folder, tmp_path_factory):
    from trl import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

    root = tmp_path_factory.mktemp("trl")
    keys = {"use_cpu": True, "bf16": False, "report_to": "none", "max_steps": 3}
    keys |= {"learning_rate": 0.03, "save_strategy": "no", "gradient_checkpointing": False}
    lora = {"r": 2, "target_modules": "all-linear", "lora_dropout": 0.1}
    sft = SFTTrainer(
        str(folder),
        SFTConfig(str(root / "sft"), **keys),
        train_dataset=Dataset.from_list([{"text": "a word? Yes"}, {"text": "a number: 7"}]),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    reward = RewardTrainer(
        str(folder),
        RewardConfig(str(root / "reward"), **keys),
        train_dataset=Dataset.from_list([{"prompt": "It", "chosen": " is", "rejected": " no"}]),
        peft_config=LoraConfig(task_type="SEQ_CLS", **lora),
    )
    for trainer in (sft, reward):
        trainer.train()
        trainer.save_model()
        trainer.model.eval()
    assert not (root / "sft/config.json").exists()
    return root, sft.model, reward.model


def ppo_keys(root, value="reward"):
    model = f"{{_component_: rollout.hub.value_model, name: {root}/reward}}"
    rewards = [
        f"{{_component_: rollout.rewards.reward_model, model: {model}}}",
        f"{{_component_: rollout.rewards.classifier, model: {root}/reward, chat: false}}",
        "{_component_: tests.recipes.toy.spy, weight: 0}",
    ]
    return [
        "policy_model=rollout.hub.transformers_model",
        f"policy_model.name={root}/sft",
        f"value_model={{_component_: rollout.hub.value_model, name: {root}/{value}}}",
        f"rewards=[{', '.join(rewards)}]",
        "max_steps=2",
    ]


@pytest.mark.parametrize("value", ["reward", marks.slow("sft")])
@torch.no_grad()
def test_ppo_runs_from_them_with_no_kl_and_the_reward_models_own_scores(
    trl, train, tokenizer, value
):
    root, sft, reward = trl
    with torch.enable_grad():
        train("ppo", *ppo_keys(root, value))
    assert [x["kl"] == 0 for x in history()] == [True, False]
    seen, samples = toy.SEEN[0], lines("out/samples.jsonl")
    for prompt, ids, sample in zip(seen["ids"], seen["tokens"], samples, strict=False):
        own = reward(torch.tensor([prompt + ids])).logits.item()
        assert sample["reward/reward_model"] == pytest.approx(own, abs=1e-4)
        if "</s>" not in sample["prompt"]:  # as TRL's trainer encodes a text
            text = tokenizer(sample["prompt"] + sample["completion"] + tokenizer.eos_token)
            own = reward(torch.tensor([text.input_ids])).logits.item()
            assert sample["reward/classifier"] == pytest.approx(own, abs=1e-4)
    trained = weights()
    assert all("lora_" in key or ".score." in key for key in trained)
    assert any(key.startswith("value.") and ".score." in key for key in trained)

    ids = torch.tensor(tiny.prompts(9))
    main(["export", "out", "exported"])
    merged = AutoModelForCausalLM.from_pretrained("out/policy")(ids).logits
    for other in (
        AutoPeftModelForCausalLM.from_pretrained("out/policy/adapter"),
        AutoModelForCausalLM.from_pretrained("exported"),
    ):
        torch.testing.assert_close(other(ids).logits, merged, atol=1e-4, rtol=0)
    assert 0 < (merged - sft(ids).logits).abs().max() < 1


def test_the_policy_and_the_values_are_the_trainers_own(trl):
    root, sft, reward = trl
    policy, prompts = hub.transformers_model(root / "sft"), tiny.prompts(5, 9)
    out = rollout.generate(policy, prompts, max_new_tokens=5, stop_tokens=[])
    oracle.assert_matches(sft, prompts, out)
    values = rollout.values(hub.value_model(root / "reward"), out)
    own = reward(torch.tensor([prompts[0] + out.completions[0][:-1]])).logits
    torch.testing.assert_close(values[0, -1], own[0, 0], atol=1e-4, rtol=0)


def test_a_reward_model_whose_pad_id_is_the_eos_is_read_where_it_was_trained(trl):
    root, _, reward = trl
    ours = rollout.rewards.reward_model(hub.value_model(root / "reward"))
    own = reward(torch.tensor([[5, 6, 7, tiny.EOS]])).logits.item()
    assert ours(prompt_ids=[[5, 6]], completion_ids=[[7, tiny.EOS]]) == pytest.approx(
        [own], abs=1e-4
    )


@pytest.mark.slow
def test_in_bf16_the_adapters_keep_all_their_digits(trl, train):
    root, *_ = trl
    keys = [f"policy_model.name={root}/sft", "dtype=bf16", "kl_coeff=0.1", "optimizer.lr=0"]
    train("grpo", *keys, "max_steps=1")
    first = load_file(root / "sft/adapter_model.safetensors")
    found = {k.removeprefix("policy.").replace(".default", ""): x for k, x in weights().items()}
    torch.testing.assert_close(found, first, atol=0, rtol=0)
    assert history()[0]["kl"] == 0


@pytest.mark.slow
def test_two_processes_give_the_run_of_one(trl, train):
    keys = [*ppo_keys(trl[0]), "optimizer=torch.optim.SGD", "critic_warmup_steps=1"]
    train("ppo", *keys, "output_dir=one")
    launch.Ranks(2, launch.recipe, "ppo", train.arguments("ppo", *keys)).wait().require_success()
    assert_same_run("out", "one")


def test_another_reference_gives_the_kl_from_it(trl, train, folder):
    root, sft, _ = trl
    keys = [f"policy_model.name={root}/sft", "rewards.0=tests.recipes.toy.spy", "kl_coeff=0.1"]
    keys += ["reference_model=rollout.hub.transformers_model", f"reference_model.name={folder}"]
    train("grpo", *keys, "max_steps=1", "temperature=1")
    base, (seen,) = AutoModelForCausalLM.from_pretrained(folder), toy.SEEN
    with torch.no_grad():
        rows = zip(seen["ids"], seen["tokens"], strict=True)
        kls = [(oracle.logprobs(sft, *x) - oracle.logprobs(base, *x)).sum() for x in rows]
    assert history()[0]["kl"] == pytest.approx(sum(kls).item() / 8, abs=1e-3)
    assert abs(history()[0]["kl"]) > 0.01


def test_a_folder_that_cannot_serve_is_named(trl, tmp_path):
    root, *_ = trl
    with pytest.raises(ValueError, match="has a classifier's adapters"):
        hub.transformers_model(root / "reward")
    with pytest.raises(ValueError, match="no classifier's head"):
        rollout.rewards.classifier(str(root / "sft"))
    with pytest.raises(ValueError, match="head is untrained"):
        rollout.rewards.reward_model(hub.value_model(root / "sft"))
    copy = Path(shutil.copytree(root / "sft", tmp_path / "copy"))
    for file in copy.glob("tokenizer*"):
        file.unlink()
    assert hub.tokenizer(copy).encode("Hi") == hub.tokenizer(root / "sft").encode("Hi")
    _, *others = load_file(copy / "adapter_model.safetensors").items()
    save_file({key: x.clone() for key, x in others}, copy / "adapter_model.safetensors")
    with pytest.raises(ValueError, match="do not fit their base"):
        hub.transformers_model(copy)
    config = json.loads((copy / "adapter_config.json").read_text())
    (copy / "adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": "/gone"})
    )
    with pytest.raises(ValueError, match=r"adapter_config\.json: cannot load '/gone'"):
        hub.transformers_model(copy)
