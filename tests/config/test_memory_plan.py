"""A run says what it will hold, and one that cannot fit is refused with keys that help."""

import re
from types import SimpleNamespace

import pytest
import torch
from rollout.recipes import grpo
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import QWEN3
from rollout.config import components, loader, memory_plan, optimizer
from rollout.config.memory_plan import MemoryPlanner
from rollout.config.reading import load_config
from rollout.distributed.ranks import ALONE
from rollout.engine.live_model import LiveModel
from rollout.engine.options import EngineOptions
from rollout.errors import InputError
from rollout.kernels.device import tensor_bytes
from rollout.models.stages import Stage
from rollout.trainer.collector import Collector
from rollout.trainer.lora import with_adapters
from rollout.trainer.updater import Updater

GB = 10**9
CARDS = {24: 24 * 2**30, 80: 80 * 10**9}
DRIVER = GB  # what CUDA itself takes, with room to spare


@pytest.fixture
def plan_for(monkeypatch):
    """The planner of a bundled config, whose model is on the meta device."""

    def planner(name, card, *overrides, ranks=1):
        monkeypatch.setattr("rollout.config.run_config.process_count", lambda: ranks)
        cfg = load_config(grpo.Config, name, ["device=cpu", *overrides])
        dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[cfg.dtype]
        with torch.device("meta"):
            if name.startswith("qwen3"):
                sizes = QWEN3[cfg.policy_model["name"].removeprefix("Qwen/Qwen3-")]
                model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes), dtype=dtype)
            else:
                model = components.build("policy_model", cfg.policy_model).to(dtype)
            for module in ("config.memory_plan", "engine.budget", "scoring.head", "trainer.lora"):
                monkeypatch.setattr(f"rollout.{module}.total_memory", lambda _: CARDS[card])
            model = with_adapters(model, cfg.lora)
        free = CARDS[card] - DRIVER - sum(x.nbytes for x in model.parameters()) // ranks
        for module in ("config.memory_plan", "engine.budget"):
            monkeypatch.setattr(f"rollout.{module}.free_memory", lambda _: free)
        stages = cfg.pipeline_stages
        live = LiveModel(model, EngineOptions(), Stage(0, stages) if stages > 1 else None)
        task = SimpleNamespace(examples=[SimpleNamespace(tokens=[0] * 256)], held_out=[])
        link = SimpleNamespace(stages=stages, ranks=SimpleNamespace(size=ranks))
        state = {"state_share": 2, "holds_reference": False}
        return MemoryPlanner(cfg, task, link, {"policy": model}, live, **state)

    monkeypatch.setattr("rollout.models._unsupported_set_up", lambda model: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    return planner


@pytest.mark.parametrize(
    ("name", "card", "ranks", "billions"),
    [("grpo_lora", 24, 1, 4.1), ("grpo", 80, 1, 1.7), ("grpo_moe", 80, 8, 30.6)],
)
def test_the_qwen3_configs_fit_their_cards(plan_for, name, card, ranks, billions):
    planner = plan_for(f"qwen3/{name}", card, ranks=ranks)
    planner.require_fit()
    assert planner.plan.weights * ranks / 2 / GB == pytest.approx(billions, abs=0.06)
    print(planner.plan)


@pytest.mark.parametrize(
    ("name", "card", "ranks", "overrides", "expected"),
    [
        ("qwen2_5/grpo", 24, 1, [], "lora.rank=16"),
        ("qwen3/grpo_lora", 24, 1, ["max_generated_tokens=40000"], "max_generated_tokens=20000"),
        ("qwen3/grpo_lora", 24, 1, ["enable_activation_checkpointing=false"], "checkpointing=true"),
        ("qwen3/grpo_lora", 24, 1, ["engine.max_cache_tokens=200000"], "max_cache_tokens=null"),
        ("qwen3/grpo_lora", 24, 1, ["dtype=fp32", "max_generated_tokens=16384"], "dtype=bf16"),
        ("qwen3/grpo_moe", 24, 8, [], "pipeline_stages=8"),
        (
            "qwen3/grpo",
            24,
            1,
            ["enable_activation_checkpointing=false", "max_generated_tokens=16384", "kl_coeff=0.1"],
            "together would make it fit: enable_activation_checkpointing=true lora.rank=16",
        ),
    ],
)
@pytest.mark.slow
def test_the_keys_that_a_refusal_names_do_make_it_fit(
    plan_for, name, card, ranks, overrides, expected
):
    with pytest.raises(InputError, match="does not fit in memory") as refusal:
        plan_for(name, card, *overrides, ranks=ranks).require_fit()
    assert expected in str(refusal.value)
    advice = str(refusal.value).partition("make it fit: ")[2]
    for keys in advice.split(", "):
        plan_for(name, card, *overrides, *keys.split(), ranks=ranks).require_fit()


def test_a_model_that_no_key_can_help_is_refused_as_such(plan_for):
    with pytest.raises(InputError, match="No key would make it fit"):
        plan_for("qwen3/grpo_moe", 24).require_fit()


@pytest.mark.parametrize("keys", [["dtype=bf16"], ["lora.rank=2"], ["optimizer=torch.optim.SGD"]])
def test_the_plan_has_the_bytes_that_the_run_then_holds(train, recipe, keys, monkeypatch, capsys):
    plans, held, update = [], {}, Updater.update
    monkeypatch.setattr(MemoryPlanner, "require_fit", lambda planner: plans.append(planner.plan))

    def watched(updater):
        result = update(updater)
        states = [x for state in updater.optimizer.state.values() for x in state.values() if x.ndim]
        held["optimizer"] = sum(x.nbytes for x in states)
        held["copies"] = sum(copy.nbytes for _, copy in updater._copies)
        return result

    monkeypatch.setattr(Updater, "update", watched)
    train(recipe, "max_steps=1", "kl_coeff=0.1", *keys)
    assert held == {"optimizer": plans[-1].optimizer, "copies": plans[-1].copies}
    shown = r"(?s)Memory plan: .*weights .*reference .*cache of .*gradients .*one pass of"
    assert re.search(shown, capsys.readouterr().out)


def test_a_run_is_refused_before_it_copies_the_reference_or_samples(train, recipe, monkeypatch):
    monkeypatch.setattr(memory_plan, "total_memory", lambda device: 10**5)
    monkeypatch.setattr("rollout.config.building.Reference", None)
    monkeypatch.setattr(Collector, "collect", None)
    assert "does not fit in memory" in train.fails(recipe, "kl_coeff=0.1")


def test_an_8_bit_optimizer_counts_as_it_is():
    keys = ["device=cpu", "optimizer=bitsandbytes.optim.AdamW8bit"]
    cfg = load_config(grpo.Config, "qwen3/grpo", keys)
    assert 0.5 <= optimizer.try_out(cfg, torch.device("cpu"), ALONE) < 0.7


def test_weights_that_the_device_cannot_hold_are_refused_by_their_key(llama, monkeypatch):
    monkeypatch.setattr(loader, "free_memory", lambda device: 1000)
    with pytest.raises(InputError, match=r"policy_model has .* GB of weights, and the cuda"):
        loader._require_room("policy_model", llama, torch.device("cuda"))


def test_a_quantised_weight_counts_as_it_is_stored():
    from torchao.dtypes.nf4tensor import to_nf4

    weight = torch.randn(256, 256, dtype=torch.bfloat16)
    assert 1 / 4 <= tensor_bytes(to_nf4(weight)) / tensor_bytes(weight) < 0.3
