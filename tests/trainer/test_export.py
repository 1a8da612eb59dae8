"""What a run exports behaves as the policy that it trained, and claims nothing that is not so."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig

from rollout.config.command import main
from rollout.config.loader import Loader, ModelSource
from tests import oracle, tiny
from tests.distributed import launch
from tests.runs import history, rewards, weights

pytestmark = pytest.mark.filterwarnings("ignore:Found an incompatible version of torchao")
TRANSFORMERS = "policy_model=rollout.hub.transformers_model"


@pytest.mark.parametrize("loader", ["transformers_model", "torchtune_model"])
def test_the_export_stops_where_training_did(train, folder, tokenizer, loader):
    template = "{% for m in messages %}{{ m.content }}<s>{% endfor %}"
    Path("ends_in_bos.jinja").write_text(template)
    keys = ["chat_template=ends_in_bos.jinja", "dataset.chat=true", "stop_token_ids=null"]
    train("grpo", f"policy_model=rollout.hub.{loader}", *keys, "max_steps=1")
    main(["export", "out", "again"])
    for path in ("out/policy", "again"):
        ends = AutoModelForCausalLM.from_pretrained(path).generation_config.eos_token_id
        assert ends == GenerationConfig.from_pretrained(path).eos_token_id == [tiny.BOS, tiny.EOS]


@pytest.mark.parametrize("kind", ["as loaded", "merged", "pissa"])
def test_an_adapter_names_a_base_only_if_it_was_trained_on_those_weights(fit, folder, kind):
    model, keys = AutoModelForCausalLM.from_pretrained(folder), {"lora": {"rank": 4}}
    if kind == "merged":
        model = get_peft_model(model, LoraConfig(init_lora_weights=False)).merge_and_unload()
    elif kind == "pissa":
        model, keys = get_peft_model(model, LoraConfig(init_lora_weights="pissa")), {}
    fit(policy_model=model, max_steps=1, **keys)
    adapter = Path("fitted/policy/adapter")
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == (str(folder) if kind == "as loaded" else None)


@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_weights_that_transformers_does_not_load_are_copied_over(train, folder, shard_size):
    shutil.copytree(folder, "base", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained("base", max_shard_size=shard_size)
    heads = {"mtp.fc.weight": torch.rand(3, 3), "model.layers.2.enorm.weight": torch.rand(3)}
    file, index = max(Path("base").glob("*.safetensors")), Path("base/model.safetensors.index.json")
    save_file({k: x.clone() for k, x in load_file(file).items()} | heads, file, {"format": "pt"})
    if index.exists():
        listed = json.loads(index.read_text())
        listed["weight_map"] |= dict.fromkeys(heads, file.name)
        index.write_text(json.dumps(listed))
    train("grpo", TRANSFORMERS, "policy_model.name=base", "max_steps=1")
    exported = load_file("out/policy/model.safetensors")
    torch.testing.assert_close({key: exported[key] for key in heads}, heads, atol=0, rtol=0)


def test_a_policy_that_asks_for_flash_attention_is_exported(fit):
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    model.config._attn_implementation = "flash_attention_2"
    fit(policy_model=model, max_steps=1)
    assert Path("fitted/policy/model.safetensors").exists()
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("setting", [{"layer_replication": [(0, 2), (1, 2)]}, {"lora_bias": True}])
def test_adapters_that_cannot_be_merged_are_refused_at_the_start(fit, setting):
    model = get_peft_model(tiny.llama(vocab=tiny.BYTE_VOCAB), LoraConfig(**setting))
    with pytest.raises(ValueError, match=f"policy_model has peft's {next(iter(setting))}"):
        fit(policy_model=model)
    assert not history("fitted")


def deepseek():
    return tiny.hf("deepseek_v3", vocab_size=tiny.BYTE_VOCAB, **tiny.SETTINGS["deepseek_v3"])


@pytest.mark.parametrize("is_from_the_hub", [True, False])
def test_bf16_gives_the_weights_that_from_pretrained_would(tmp_path, is_from_the_hub):
    deepseek().save_pretrained(tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    node = {"_component_": "rollout.hub.transformers_model", "name": str(tmp_path)}
    if not is_from_the_hub:
        node = {"_component_": f"{__name__}.in_fp32", "name": str(tmp_path)}
    model = Loader("cpu", "bf16", tmp_path).load(ModelSource("policy_model", node))
    assert expected["model.layers.1.mlp.gate.weight"].dtype == torch.float32
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)


def in_fp32(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["whole", "lora"])
@pytest.mark.slow
def test_routers_stay_in_fp32_on_several_ranks(train, folder, more):
    deepseek().save_pretrained("deepseek")
    keys = [TRANSFORMERS, "policy_model.name=deepseek", f"tokenizer.name={folder}", "dtype=bf16"]
    arguments = train.arguments(
        "grpo", *keys, *more, "max_steps=1", "optimizer.lr=0", rewards("spy")
    )
    launch.Ranks(2, launch.recipe, "grpo", arguments).wait().require_success()
    name = "model.layers.1.mlp.gate.weight"
    first, exported = (
        load_file(f"{x}/model.safetensors")[name] for x in ("deepseek", "out/policy")
    )
    assert torch.equal(first, exported)
    assert history()[0]["kl"] == 0
    assert weights()


@pytest.mark.parametrize("modules", ["[lm_head]", "[q_proj]"])
def test_an_adapter_on_a_tied_head_is_exported_as_it_was_trained(train, tokenizer, modules):
    import peft

    tiny.hf("llama", vocab_size=tiny.BYTE_VOCAB, tie_word_embeddings=True).save_pretrained("tied")
    tokenizer.save_pretrained("tied")
    keys = ["policy_model.name=tied", "lora.rank=4", f"lora.modules={modules}", "optimizer.lr=0.05"]
    train("grpo", *keys, "max_steps=2")
    exported, base = map(AutoModelForCausalLM.from_pretrained, ("out/policy", "tied"))
    before = oracle.logprobs(base, [1, 2], [3, 4, 5])
    trained = oracle.logprobs(
        peft.PeftModel.from_pretrained(base, "out/policy/adapter"), [1, 2], [3, 4, 5]
    )
    assert (trained - before).abs().max() > 0.01
    assert (trained - oracle.logprobs(exported, [1, 2], [3, 4, 5])).abs().max() < 1e-3
    assert exported.config.tie_word_embeddings == (modules == "[q_proj]")


@pytest.mark.parametrize("lora", [["lora.rank=4"], []])
def test_a_buffer_that_bf16_rounds_does_not_fail_the_export(train, tokenizer, lora):
    """Gemma scales its embeddings by the square root of 72 here, which bf16 rounds to 8.5."""
    sizes = {"vocab_size": tiny.BYTE_VOCAB, "hidden_size": 72}
    tiny.hf("gemma2", tie_word_embeddings=False, **sizes).save_pretrained("gemma")
    tokenizer.save_pretrained("gemma")
    train("grpo", "policy_model.name=gemma", "dtype=bf16", "max_steps=1", *lora)
    assert Path("out/policy/model.safetensors").exists()


def with_other_rotary_base(name):
    from rollout import hub

    model = hub.torchtune_model(name)
    model.transformers_config.rope_parameters["rope_theta"] *= 4
    return model


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_export_that_differs_from_the_trained_policy_is_not_called_done(train, dtype):
    model = f"policy_model={__name__}.with_other_rotary_base"
    assert "nats off" in train.fails("grpo", model, "max_steps=1", f"dtype={dtype}")
    assert not Path("out/policy").exists()
    assert Path("out/policy_unverified/model.safetensors").exists()
