"""torchtune's PPO config for Mistral 7B, at a tiny size."""

import json
from importlib.metadata import distribution
from pathlib import Path

import sentencepiece

from tests import tiny

NAME = "mistral/7B_full_ppo_low_memory"
CONFIG = distribution("torchtune").locate_file(f"recipes/configs/{NAME}.yaml")


def tiny_keys():
    """Writes the files into the working folder. Returns the policy, and the overrides."""
    texts = [f"The film number {i} was {word}." for i in range(30) for word in ("fine", "odd")]
    Path("texts").mkdir()
    Path("texts/train.jsonl").write_text("\n".join(json.dumps({"prompt": x}) for x in texts))
    policy = tiny.hf("mistral", vocab_size=300, rms_norm_eps=1e-5)
    policy.save_pretrained("mistral")
    auto = tiny.AutoModelForSequenceClassification
    tiny.hf("mistral", auto=auto, vocab_size=301, num_labels=1).save_pretrained("reward")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix="mistral/tokenizer",
        model_type="bpe",
        byte_fallback=True,
        vocab_size=300,
    )
    Path("mistral/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')

    sizes = (
        "num_layers=2 num_heads=4 num_kv_heads=2 embed_dim=32 intermediate_dim=64 max_seq_len=128"
    )
    keys = [
        f"{model}.{size}"
        for model, vocab in (("policy_model", 300), ("reward_and_value_model", 301))
        for size in [*sizes.split(), f"vocab_size={vocab}"]
    ]
    for role, folder in (
        ("", "mistral"),
        ("ref_policy_", "mistral"),
        ("value_", "reward"),
        ("reward_", "reward"),
    ):
        keys += [f"{role}checkpointer.checkpoint_dir={folder}"]
        keys += [f"{role}checkpointer.checkpoint_files=[model.safetensors]"]
    keys += ["policy_model=torchtune.models.mistral.mistral", "stop_token_ids=[2,270]"]
    keys += ["tokenizer.path=mistral/tokenizer.model", "dataset.source=texts", "output_dir=out"]
    keys += ["device=cpu", "optimizer=torch.optim.AdamW", "optimizer.lr=1e-2"]
    keys += ["batch_size=8", "forward_batch_size=4", "ppo_batch_size=4", "num_steps=24"]
    return policy, keys
