"""Each training workload as one config, which rollout and its peer both follow."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from benchmarks import pictures, workloads
from rollout import hub
from rollout.rewards import classifier

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENINGS = ["The movie was", "I thought the food was", "This book is", "Our trip to the coast"]
ConfigTree = dict[str, Any]

_SIZES = {
    "vocab_size": 49152,
    "num_layers": 30,
    "num_heads": 9,
    "num_kv_heads": 3,
    "embed_dim": 576,
    "max_seq_len": 8192,
    "intermediate_dim": 1536,
    "rope_base": 100_000,
}


class Tokenizer:
    """SmolLM2's, in torchtune's terms. That recipe needs a pad id that no prompt holds."""

    bos_id, eos_id, pad_id, stop_tokens, vocab_size = None, 2, 16, (2,), 49152

    def __init__(self) -> None:
        inner = hub.tokenizer(INSTRUCT)
        self.encode, self.decode = lambda text, **_: inner.encode(text), inner.decode


def token_dataset(tokenizer: Tokenizer, path: str) -> list[dict[str, list[int]]]:
    return [{"tokens": ids, "labels": ids} for ids in json.loads(Path(path).read_text())]


def ppo(data: Path, scratch: Path, steps: int) -> ConfigTree:
    """In the keys of torchtune's recipe, which both sides run as they are."""
    policy = Path(snapshot_download(INSTRUCT, allow_patterns=["*.json", "model.safetensors"]))
    (reward := scratch / "reward").mkdir(exist_ok=True)
    shutil.copyfile(policy / "config.json", reward / "config.json")
    head = torch.randn(1, 576, generator=torch.Generator().manual_seed(0)) / 50
    weights = load_file(policy / "model.safetensors") | {"score.weight": head}
    save_file(weights, reward / "model.safetensors")
    prompts = workloads.build("ragged", data, hub.tokenizer(INSTRUCT)).prompts[:16]
    (scratch / "prompts.json").write_text(json.dumps([ids[-96:] for ids in prompts] * steps))

    def checkpointer(folder: Path, model_type: str) -> ConfigTree:
        return {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": str(folder),
            "checkpoint_files": ["model.safetensors"],
            "output_dir": "${output_dir}",
            "model_type": model_type,
        }

    return {
        "tokenizer": {"_component_": f"{__name__}.Tokenizer"},
        "dataset": {"_component_": f"{__name__}.token_dataset", "path": f"{scratch}/prompts.json"},
        "policy_model": {
            "_component_": "torchtune.models.llama3_2.llama3_2",
            "scale_factor": 1,
            **_SIZES,
        },
        "reward_and_value_model": {
            "_component_": "torchtune.models.mistral.mistral_classifier",
            "num_classes": 1,
            **_SIZES,
        },
        "checkpointer": checkpointer(policy, "LLAMA3_2"),
        "ref_policy_checkpointer": checkpointer(policy, "LLAMA3_2"),
        "value_checkpointer": checkpointer(reward, "REWARD"),
        "reward_checkpointer": checkpointer(reward, "REWARD"),
        "num_steps": 16 * steps,
        "batch_size": 16,
        "forward_batch_size": 16,
        "ppo_batch_size": 8,
        "ppo_epochs": 1,
        "gradient_accumulation_steps": 1,
        "max_generated_tokens": 64,
        "temperature": 0.7,
        "top_k": None,
        "stop_token_ids": [2],
        "min_response_length": None,
        "penalise_no_eos": False,
        "reward_penalty": -3,
        "whiten_rewards": False,
        "gamma": 1,
        "lmbda": 0.95,
        "kl_coeff": 0.01,
        "loss": {"_component_": "torchtune.rlhf.loss.PPOLoss", "epsilon": 0.2},
        "compile": False,
        "optimizer_in_bwd": False,
        "enable_kv_cache": True,
        **_shared(3e-6),
    }


def grpo_short(data: Path, scratch: Path, steps: int) -> ConfigTree:
    reward = {"_component_": "rollout.rewards.classifier", "model": SENTIMENT, "label": "positive"}
    rows = [{"prompt": opening} for opening in OPENINGS]
    return _grpo(BASE, rows, reward, scratch, steps) | {"max_generated_tokens": 24}


def grpo_sparse(data: Path, scratch: Path, steps: int) -> ConfigTree:
    config = grpo_short(data, scratch, steps)
    reward = config["rewards"][0] | {"_component_": f"{__name__}.half_flat"}
    return config | {"rewards": [reward], "kl_coeff": 0.0}


def half_flat(model: str, label: str, device: Any = "cpu") -> Any:
    """The sentiment, but a constant for two of the openings, as if those were too hard."""
    sentiment = classifier(model, label=label, device=device)

    def reward(prompts: Any, completions: Any, answer: Any = None) -> list[float]:
        scores = sentiment(prompts=prompts, completions=completions)
        return [x * (prompt in OPENINGS[::2]) for prompt, x in zip(prompts, scores, strict=True)]

    return reward


def grpo_long(data: Path, scratch: Path, steps: int) -> ConfigTree:
    shots = [
        {"role": role, "content": row[key]}
        for row in workloads.read(data / "gsm8k_train.jsonl")[:2]
        for role, key in (("user", "question"), ("assistant", "answer"))
    ]
    rows = [
        {"prompt": [*shots, {"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in workloads.read(data / "gsm8k_test.jsonl")[:2]
    ]
    reward = {"_component_": "rollout.rewards.exact_answer"}
    return _grpo(INSTRUCT, rows, reward, scratch, steps) | {"max_generated_tokens": 64}


def grpo_pictures(data: Path, scratch: Path, steps: int) -> ConfigTree:
    """Each step has new pictures, so that no features are left from the step before."""
    rows = []
    for index, image in enumerate(pictures.pictures(pictures.PICTURES * steps)):
        image.save(path := scratch / f"{index}.png")
        prompt = [{"role": "user", "content": pictures.QUESTION}]
        rows.append({"prompt": prompt, "image": str(path), "answer": "3"})
    reward = {"_component_": f"{__name__}.letters"}
    processor = {"_component_": "rollout.hub.processor", "do_image_splitting": False}
    return _grpo(pictures.MODEL, rows, reward, scratch, steps) | {
        "tokenizer": processor | {"name": pictures.MODEL},
        "batch_size": pictures.PICTURES,
        "min_generated_tokens": pictures.NEW_TOKENS,
        "max_generated_tokens": pictures.NEW_TOKENS,
    }


def letters() -> Any:
    """A reward that costs nothing, and differs within each group."""
    return lambda prompts, completions, answer: [len(str(x)) / 100 for x in completions]


def _grpo(name: str, rows: list[Any], reward: ConfigTree, scratch: Path, steps: int) -> ConfigTree:
    (scratch / "prompts.json").write_text(json.dumps(rows))
    return {
        "policy_model": {"_component_": "rollout.hub.transformers_model", "name": name},
        "tokenizer": {"_component_": "rollout.hub.tokenizer", "name": name},
        "dataset": {"source": f"{scratch}/prompts.json"},
        "rewards": [reward],
        "max_steps": steps,
        "batch_size": len(rows),
        "n": 8,
        "temperature": 1.0,
        "kl_coeff": 0.04,
        "clip_grad_norm": 1.0,
        **_shared(1e-6),
    }


def _shared(lr: float) -> ConfigTree:
    return {
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": lr, "fused": True},
        "enable_activation_checkpointing": False,
        "resume_from_checkpoint": False,
        "shuffle": False,
        "seed": 0,
        "dtype": "fp32",
    }


WORKLOADS = {
    "ppo": ppo,
    "grpo-short": grpo_short,
    "grpo-sparse": grpo_sparse,
    "grpo-long": grpo_long,
    "grpo-pictures": grpo_pictures,
}
