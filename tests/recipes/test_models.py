"""Loading, training and exporting the models that are not plain Llamas."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rollout
from rollout import hub
from rollout.trainer.lora import LoraOptions, with_adapters
from tests import oracle, tiny
from tests.runs import history
from tests.saved_models import save_remote_code, save_tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*takes the general path")]


@pytest.mark.parametrize(
    ("model_type", "recipe", "keys"),
    [
        ("qwen3_5", "grpo", ["lora.rank=2", "dtype=bf16"]),
        ("gemma3", "ppo", ["enable_activation_checkpointing=true"]),
        ("gpt_oss", "grpo", []),
        ("mamba2", "grpo", ["lora.rank=2"]),
        ("bloom", "ppo", ["lora.rank=2", "enable_activation_checkpointing=true"]),
    ],
)
def test_it_trains_and_exports_whole(train, tokenizer, monkeypatch, model_type, recipe, keys):
    before = save_tiny(model_type, tokenizer, monkeypatch)
    Path("model/preprocessor_config.json").write_text("{}")
    policy = "policy_model={_component_: rollout.hub.transformers_model, name: model}"
    train(recipe, policy, "max_steps=2", *keys)
    if "dtype=bf16" not in keys:
        assert max(row["logprob_gap"] for row in history()) < oracle.TOLERANCE
    after = load_file("out/policy/model.safetensors")
    assert after.keys() == before.keys()
    rounded = torch.bfloat16 if "dtype=bf16" in keys else torch.float32
    changed = [x for x in before if not torch.equal(before[x].to(rounded), after[x].to(rounded))]
    assert changed
    assert not [name for name in changed if "vis" in name]
    has_tower = any("vis" in name for name in before)
    assert has_tower == (model_type in ("gemma3", "qwen3_5"))
    assert Path("out/policy/preprocessor_config.json").exists() == has_tower


def test_remote_code_runs_trains_and_exports_only_when_trusted(train, tokenizer, monkeypatch):
    tokenizer.save_pretrained("model")
    save_remote_code(Path("model").resolve(), monkeypatch)
    assert "trust_remote_code" in train.fails("grpo", "policy_model.name=model")
    keys = ["policy_model.trust_remote_code=true", "tokenizer.trust_remote_code=true"]
    train("grpo", "policy_model.name=model", "max_steps=1", "output_dir=trusted", *keys)
    trained, prompts = hub.transformers_model("trusted/policy", True), tiny.prompts(5, 2)
    oracle.assert_matches(trained, prompts, rollout.generate(trained, prompts, max_new_tokens=4))


@pytest.fixture
def quantisable(train, tokenizer):
    tiny.llama(vocab=tiny.BYTE_VOCAB, width=64).save_pretrained("model")
    tokenizer.save_pretrained("model")
    return ["policy_model.name=model", "policy_model.load_in_4bit=true"]


def test_qlora_generates_and_scores_as_its_own_forward_and_keeps_its_weights(quantisable):
    model = with_adapters(hub.transformers_model("model", load_in_4bit=True), LoraOptions(rank=2))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    prompts, before = tiny.prompts(9, 2), [x.detach().clone() for x in model.parameters()]
    out = rollout.generate(model, prompts, max_new_tokens=6, n=2)
    rollout.score(model, out).sum().backward()
    assert all(map(torch.equal, before, model.parameters()))
    ours = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}

    model.train().zero_grad()  # in eval mode, bitsandbytes' own forward may repack the weights
    oracle.assert_matches(model, prompts, out)
    for row, completion in enumerate(out.completions):
        oracle.logprobs(model, prompts[row // 2], completion).sum().backward()
    for name, gradient in ours.items():
        torch.testing.assert_close(gradient, model.get_parameter(name).grad, atol=1e-4, rtol=1e-4)


def test_qlora_trains_resumes_and_exports(train, quantisable):
    assert "Set lora.rank" in train.fails("grpo", *quantisable, "output_dir=refused")
    train("grpo", *quantisable, "lora.rank=2", "max_steps=1")
    train("grpo", *quantisable, "lora.rank=2", "max_steps=2", "resume_from_checkpoint=true")
    assert [row["logprob_gap"] < oracle.TOLERANCE for row in history()] == [True, True]
    assert history()[1]["kl"] != 0
    assert "quantization_config" not in json.loads(Path("out/policy/config.json").read_text())
    assert Path("out/policy/adapter/adapter_model.safetensors").exists()
