"""No rank holds a whole model before it is sharded."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers

import rollout
from rollout import hub, rewards
from rollout.config.loader import Loader, ModelSource
from rollout.config.rewards import build_rewards, reward_sources
from rollout.distributed.ranks import Ranks
from rollout.engine.live_model import LiveModel
from rollout.engine.options import EngineOptions, Options
from rollout.environments.per_sample import Environments
from rollout.models.stages import Stage, is_dropped, layers_of
from rollout.models.tokenizers import wrap_tokenizer
from tests import oracle, tiny
from tests.distributed import launch
from tests.saved_models import save_classifier, save_remote_code

SPECIAL_IDS = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": tiny.EOS}
CLASSIFIERS = {
    "bert": {"pad_token_id": 0},
    "llama": {},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, **SPECIAL_IDS},
    "t5": SPECIAL_IDS,
}


def share_in_memory(part, whole):
    held = sum(x.untyped_storage().nbytes() for x in part.parameters())
    return held / sum(x.nbytes for x in whole.parameters())


class CheckedLoader(Loader):
    def __init__(self):
        super().__init__("cpu", "fp32", Path("out"), Ranks.of(torch.distributed.group.WORLD))
        self.sharded = []

    def shard(self, model):
        assert share_in_memory(layers_of(model), layers_of(model)) < 0.6
        self.sharded.append(model)
        return super().shard(model)

    def load_sharded(self, **arguments):
        node = {"_component_": "rollout.hub.transformers_model", **arguments}
        return self.shard(self.load(ModelSource("policy_model", node), to_shard=True))


def gathers_only_its_stage(rank, folder):
    stage = LiveModel(CheckedLoader().load_sharded(name=folder), EngineOptions(), Stage(rank, 2))
    stage.load()
    whole = hub.transformers_model(folder)
    assert 0.4 < share_in_memory(stage.policy.root, whole) < 0.6
    for name, weight in stage.policy.root.named_parameters():
        assert is_dropped(weight) or torch.equal(weight, whole.get_parameter(name))


def test_no_rank_loads_or_gathers_the_whole_policy(tmp_path):
    tiny.hf("llama", num_hidden_layers=12).save_pretrained(tmp_path)
    launch.in_group(2, gathers_only_its_stage, str(tmp_path))


def generates_with_remote_code(rank, folder):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = f"{folder}/modules{rank}"
    model = CheckedLoader().load_sharded(name=folder, trust_remote_code=True)
    prompts = tiny.prompts(5, 2)
    out = rollout.generate(model, prompts, max_new_tokens=4)
    oracle.assert_matches(hub.transformers_model(folder, trust_remote_code=True), prompts, out)
    model.config.save_pretrained(f"{folder}/saved{rank}")
    assert Path(f"{folder}/saved{rank}/code.py").exists()


def test_remote_code_is_loaded_in_parts(tmp_path, monkeypatch):
    save_remote_code(tmp_path, monkeypatch)
    launch.in_group(2, generates_with_remote_code, str(tmp_path))


def rewards_as_the_whole_classifier(rank, folders):
    texts = {"prompts": ["Hi", "A longer one", "x"], "completions": ["a</s>", "bc</s>", "d</s>"]}
    texts = {name: column[: 3 * rank] for name, column in texts.items()}  # rank 0 has none
    for folder in folders:
        loader, keys = CheckedLoader(), {"model": folder, "chat": False, "batch_size": 2}
        nodes = {"rewards.0": {"_component_": "rollout.rewards.classifier", **keys}}
        environments = Environments(
            wrap_tokenizer(tiny.byte_tokenizer()), Options(max_new_tokens=1)
        )
        (reward,) = build_rewards(
            {"": reward_sources(nodes)}, {"": environments}, loader, ExitStack()
        )
        assert loader.sharded == [reward.adapter.function.model]
        expected = rewards.classifier(**keys)(**texts)
        assert len(set(expected)) == 3 * rank
        assert reward.adapter.function(**texts) == pytest.approx(expected, abs=1e-5)


def test_classifiers_are_loaded_in_parts(tmp_path, tokenizer):
    for kind, settings in CLASSIFIERS.items():
        save_classifier(tmp_path / kind, tokenizer, kind, num_labels=1, **settings)
    launch.in_group(2, rewards_as_the_whole_classifier, [str(tmp_path / x) for x in CLASSIFIERS])
