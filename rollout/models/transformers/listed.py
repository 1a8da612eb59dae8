"""The model types that our tests cover, and that need no check at run time."""

from typing import Any

from rollout.errors import ModelError

# These take the fast path with no check at run time, because the tests make that check.
MODEL_TYPES = (
    "cohere", "deepseek_v3", "falcon", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_neox",
    "gpt_oss", "gptj", "granite", "llama", "mistral", "mixtral", "olmo2", "olmo3", "opt", "phi3",
    "qwen2", "qwen3", "qwen3_moe", "stablelm",
)  # fmt: skip
# So do these, in which some layers keep a state in place of keys and values.
HYBRID_TYPES = ("lfm2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
# These need no check with images either.
VISION_TYPES = (
    "gemma3", "gemma4", "idefics3", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl",
    "qwen3_vl_moe", "smolvlm",
)  # fmt: skip

# With one of these, a model of a listed type is not the one that the tests cover.
_UNTESTED_SETTINGS = ("alibi", "add_cross_attention", "use_bidirectional_attention")
REMOTE_CODE = "transformers_modules."


def require_splittable(decoder: Any) -> None:
    """Refuse to split a model into pipeline stages, unless its type is listed.

    Only hidden states pass between stages, and other models' layers may hand on more than those.
    """
    if not is_listed(decoder, MODEL_TYPES):
        raise ModelError(
            f"this {type(decoder).__name__} cannot be split with pipeline_stages. These types can: "
            f"{', '.join(MODEL_TYPES)}."
        )


def is_listed(decoder: Any, model_types: tuple[str, ...]) -> bool:
    config = text_config(decoder)
    if decoder.config.model_type not in model_types or not getattr(config, "is_causal", True):
        return False
    if any(getattr(config, x, False) not in (False, None, "vision") for x in _UNTESTED_SETTINGS):
        return False
    # Remote code may use a listed type's name for classes of its own.
    if any(type(module).__module__.startswith(REMOTE_CODE) for module in decoder.modules()):
        return False
    return any(base.__module__.startswith("transformers.models.") for base in type(decoder).__mro__)


def text_config(decoder: Any) -> Any:
    """The language model's config. A checkpoint with a vision tower keeps it inside its own."""
    sub_configs = getattr(decoder.config, "sub_configs", {})
    return decoder.config.text_config if "text_config" in sub_configs else decoder.config
