import pytest
import torch

import rollout
from tests import oracle, tiny
from tests.models.checking import PROMPTS, check

modules = pytest.importorskip("torchtune.modules")
from torchtune.modules.peft import disable_adapter  # noqa: E402

FAMILIES = {
    "llama2": {},
    "llama3": {},
    "llama3_1": {},  # and 3.3
    "llama3_2": {},
    "mistral": {},
    "qwen2": {},
    "phi3": {},
    "gemma": {},
    "gemma2": {"sliding_window_size": 5, "hidden_capping_value": 0.5, "final_capping_value": 3.0},
}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_its_own_forward(family, lora):
    check(tiny.tune(family, lora=lora, **FAMILIES[family]))


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("family", ["llama3_2", "qwen2"])
def test_adapters_are_live_whether_on_or_off(family, use_dora):
    model = tiny.tune(family, lora=True, use_dora=use_dora, embed_dim=192, intermediate_dim=200)
    adapted = check(model)
    with disable_adapter(model):
        assert oracle.worst_error(model, PROMPTS, adapted) > 0.05
        check(model)
    model.layers[0].attn.q_proj.lora_b.weight.data.mul_(-1)
    assert oracle.worst_error(model, PROMPTS, adapted) > 0.05
    check(model)


@pytest.mark.parametrize("family", ["llama3_2", "gemma2"])
def test_caches_that_are_set_up_are_neither_used_nor_touched(family, layout):
    model, plain = tiny.tune(family), tiny.tune(family)
    model.setup_caches(batch_size=1, dtype=torch.float32)
    out = rollout.generate(model, PROMPTS, max_new_tokens=5, layout=layout)
    oracle.assert_matches(plain, PROMPTS, out)
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)
    assert model.caches_are_enabled()
    assert model.layers[0].attn.kv_cache.size == 0


def test_chunked_output_and_hidden_states_stay_set():
    model = tiny.llama("torchtune")
    model.set_num_output_chunks(4)
    model.output_hidden_states = [0]
    out = rollout.generate(model, PROMPTS, max_new_tokens=5)
    oracle.assert_matches(tiny.llama("torchtune"), PROMPTS, out)
    assert (model.num_output_chunks, model.output_hidden_states) == (4, [0])


def test_keys_reach_the_cache_unexpanded(monkeypatch):
    from rollout.cache.paged import PagedCache

    heads, attend = set(), PagedCache.attend

    def watch(cache, spec, q, k, v):
        heads.add((len(q), len(k), len(v)))
        return attend(cache, spec, q, k, v)

    monkeypatch.setattr(PagedCache, "attend", watch)
    rollout.generate(tiny.llama("torchtune"), PROMPTS, max_new_tokens=2)
    assert heads == {(4, 2, 2)}


def test_a_reward_model_is_refused():
    model = tiny.tune("mistral")
    model.output = torch.nn.Linear(32, 1)
    with pytest.raises(ValueError, match="reward or value model"):
        rollout.generate(model, PROMPTS, max_new_tokens=1)
    model.output = torch.nn.Sequential(model.output)
    with pytest.raises(ValueError, match="reward or value model"):
        rollout.generate(model, PROMPTS, max_new_tokens=1)


def test_attention_that_is_not_causal_is_refused():
    model = tiny.llama("torchtune")
    model.layers[1].attn.is_causal = False
    with pytest.raises(ValueError, match="layer 1"):
        rollout.Engine(model)


@pytest.mark.parametrize("use_dora", [False, True])
def test_the_export_merges_each_adapter_with_its_own_scale(use_dora, tmp_path):
    from rollout.models.torchtune import export

    model = tiny.tune("qwen2", lora=True, use_dora=use_dora)
    layer = model.layers[1].attn.v_proj
    layer.alpha = layer.scaling = 3.0
    expected = oracle.logits(model, [1, 2, 3])
    export.save(model, tmp_path, None)
    with export.with_saved_weights(model, tmp_path):
        torch.testing.assert_close(oracle.logits(model, [1, 2, 3]), expected, atol=2e-4, rtol=0)
