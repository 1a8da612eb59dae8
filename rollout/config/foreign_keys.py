"""Keys of TRL and verl, and our names for them. docs/moving.md has the same table."""

from collections.abc import Collection
from typing import NamedTuple

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor.", "actor_rollout_ref.rollout."
_MODEL = "actor_rollout_ref.model."


class Translation(NamedTuple):
    ours: str
    trl: tuple[str, ...]
    verl: tuple[str, ...]
    note: str = ""


TRANSLATIONS = [
    Translation("policy_model", ("model_name_or_path",), (_MODEL + "path",), "Set its name."),
    Translation("tokenizer", ("processing_class",), ()),
    Translation("dataset.source", ("train_dataset", "dataset_name"), ("data.train_files",)),
    Translation("dataset.column", (), ("data.prompt_key",)),
    Translation("dataset.max_prompt_tokens", ("max_prompt_length",), ("data.max_prompt_length",)),
    Translation("shuffle", ("shuffle_dataset",), ("data.shuffle",)),
    Translation(
        "rewards",
        ("reward_funcs", "reward_weights"),
        ("custom_reward_function.path", "custom_reward_function.name"),
        "Give a file's function by its dotted name. Each entry has its own weight.",
    ),
    Translation("n", ("num_generations",), (_ROLLOUT + "n",)),
    Translation(
        "batch_size",
        ("generation_batch_size",),
        ("data.train_batch_size",),
        "It counts prompts, where TRL counts samples.",
    ),
    Translation(
        "ppo_batch_size",
        ("per_device_train_batch_size", "steps_per_generation"),
        (_ACTOR + "ppo_mini_batch_size",),
        "It counts the samples of one update, on all processes.",
    ),
    Translation("ppo_epochs", ("num_iterations", "num_ppo_epochs"), (_ACTOR + "ppo_epochs",)),
    Translation("max_tokens_per_pass", (), (_ACTOR + "ppo_max_token_len_per_gpu",)),
    Translation(
        "max_steps",
        ("num_train_epochs",),
        ("trainer.total_training_steps", "trainer.total_epochs"),
        "It counts batches.",
    ),
    Translation("max_generated_tokens", ("max_completion_length",), ("data.max_response_length",)),
    Translation("temperature", (), (_ROLLOUT + "temperature",)),
    Translation("top_p", (), (_ROLLOUT + "top_p",)),
    Translation(
        "algorithm",
        ("loss_type", "importance_sampling_level"),
        ("algorithm.adv_estimator", _ACTOR + "policy_loss.loss_mode"),
        "A ratio for each sequence is gspo.",
    ),
    Translation("dynamic_sampling", (), ("algorithm.filter_groups.enable",)),
    Translation("dynamic_sampling_tries", (), ("algorithm.filter_groups.max_num_gen_batches",)),
    Translation(
        "max_turns",
        ("max_tool_calling_iterations",),
        (_ROLLOUT + "multi_turn.max_assistant_turns",),
        "It counts the policy's turns, with the last.",
    ),
    Translation("scale_advantages", ("scale_rewards",), ("algorithm.norm_adv_by_std_in_grpo",)),
    Translation("loss_normalisation", (), (_ACTOR + "loss_agg_mode",)),
    Translation("epsilon", (), (_ACTOR + "clip_ratio", _ACTOR + "clip_ratio_low")),
    Translation("epsilon_high", (), (_ACTOR + "clip_ratio_high",), "CISPO's cap is cispo_cap."),
    Translation("entropy_coef", (), (_ACTOR + "entropy_coeff",)),
    Translation(
        "kl_coeff", ("beta", "kl_coef"), (_ACTOR + "kl_loss_coef", "algorithm.kl_ctrl.kl_coef")
    ),
    Translation("old_logprobs", ("vllm_importance_sampling_correction",), (), "Set it to trainer."),
    Translation(
        "importance_cap", ("vllm_importance_sampling_cap", "vllm_importance_sampling_clip_max"), ()
    ),
    Translation("gamma", (), ("algorithm.gamma",)),
    Translation("lmbda", ("lam",), ("algorithm.lam",)),
    Translation("optimizer.lr", ("learning_rate",), (_ACTOR + "optim.lr",)),
    Translation("optimizer.weight_decay", ("weight_decay",), (_ACTOR + "optim.weight_decay",)),
    Translation(
        "lr_scheduler", ("lr_scheduler_type", "warmup_steps"), (_ACTOR + "optim.lr_warmup_steps",)
    ),
    Translation("clip_grad_norm", ("max_grad_norm",), (_ACTOR + "grad_clip",)),
    Translation("dtype", ("bf16",), ()),
    Translation("device", ("use_cpu",), ()),
    Translation(
        "enable_activation_checkpointing",
        ("gradient_checkpointing", "activation_checkpointing"),
        (_MODEL + "enable_gradient_checkpointing",),
    ),
    Translation(
        "lora.rank",
        ("peft_config", "lora_r"),
        (_MODEL + "lora_rank",),
        "For a LoraConfig, pass the peft model as policy_model.",
    ),
    Translation("lora.alpha", ("lora_alpha",), (_MODEL + "lora_alpha",)),
    Translation(
        "engine.max_cache_tokens",
        ("use_vllm", "vllm_gpu_memory_utilization"),
        (_ROLLOUT + "name", _ROLLOUT + "gpu_memory_utilization"),
        "There is no server to set up, and this bounds the engine's memory.",
    ),
    Translation("eval.source", ("eval_dataset",), ("data.val_files",)),
    Translation("eval.every_n_steps", ("eval_steps",), ("trainer.test_freq",)),
    Translation("eval.n", ("num_generations_eval",), (_ROLLOUT + "val_kwargs.n",)),
    Translation("eval.temperature", (), (_ROLLOUT + "val_kwargs.temperature",)),
    Translation("keep_best", ("metric_for_best_model", "load_best_model_at_end"), ()),
    Translation("save_every_n_steps", ("save_steps",), ("trainer.save_freq",)),
    Translation("keep_checkpoints", ("save_total_limit",), ("trainer.max_actor_ckpt_to_keep",)),
    Translation("metric_logger", ("report_to",), ("trainer.logger",)),
    Translation("log_every_n_steps", ("logging_steps",), ()),
    Translation("log_samples_every_n_steps", ("log_completions",), ()),
    Translation("output_dir", (), ("trainer.default_local_dir",)),
]


def explain_foreign_key(key: str, known: Collection[str]) -> str | None:
    """The message for a key of TRL or verl, if the recipe with the ``known`` keys has ours."""
    if key in known:
        return None
    for ours, trl, verl, note in TRANSLATIONS:
        if key in (*trl, *verl) and ours.partition(".")[0] in known:
            library = "TRL" if key in trl else "verl"
            return f"config key {key} is {library}'s. Here, use {ours}. {note}".rstrip()
    return None
