"""A tiny config of any transformers model type, with every kind of layer that its default has."""

from transformers import PretrainedConfig

from tests import tiny

LAYERS, HEADS, WINDOW = 4, 4, 5
_NEEDED_IF_UNSET = ("head_dim", "num_experts_per_tok", "n_routed_experts")


def _sizes(width):
    """The value of each size, under all the names that configs give it."""
    head = width // HEADS
    names = {
        "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size": tiny.VOCAB,
        "max_position_embeddings n_positions max_seq_len max_target_positions": tiny.CONTEXT,
        "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim d_embed lru_width "
        "attention_hidden_size embedding_dim input_embedding_size output_embedding_size": width,
        "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff n_inner d_inner "
        "ffn_hidden_size dim_ff intermediate_size_mlp dense_intermediate_size": 2 * width,
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
        "expert_ffn_hidden_size moe_shared_expert_intermediate_size": width,
        "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
        "num_decoder_layers num_encoder_layers num_blocks": LAYERS,
        "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
        "encoder_attention_heads num_decoder_attention_heads linear_num_value_heads": HEADS,
        "num_key_value_heads kv_n_heads linear_num_key_heads num_query_groups": 2,
        "head_dim d_head dim_head kv_channels v_head_dim linear_key_head_dim global_head_dim "
        "linear_value_head_dim hidden_size_per_layer_input qk_nope_head_dim": head,
        "qk_rope_head_dim rotary_dim": head // 2,
        "q_lora_rank kv_lora_rank": 16,
        "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
        "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts": 2,
        "n_group topk_group n_shared_experts first_k_dense_replace mamba_n_groups n_groups": 1,
        "sliding_window attention_window_size window_size attention_chunk_size": WINDOW,
        "mamba_n_heads mamba_num_heads": 2 * HEADS,
        "mamba_d_head mamba_head_dim": head,
        "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size": 8,
    }
    return {name: value for group, value in names.items() for name in group.split()}


def tiny_config(config_class, width=32, **settings):
    return config_class(**tiny_settings(config_class(), width) | settings)


def tiny_settings(default, width):
    known = {key: value for key, value in vars(default).items() if not key.startswith("_")}
    sizes = _sizes(width)
    settings = {key: sizes[key] for key, value in known.items() if key in sizes and value}
    settings |= {key: sizes[key] for key in _NEEDED_IF_UNSET if known.get(key, 0) is None}
    is_multi_head = known.get("num_key_value_heads", 0) in (None, known.get("num_attention_heads"))
    if is_multi_head or ("qk_rope_head_dim" in known and "num_key_value_heads" in known):
        settings["num_key_value_heads"] = HEADS
    if "qk_rope_head_dim" in known:  # the config works these out
        settings.pop("head_dim", None)
    if "linear_key_head_dim" in known and "rms_norm_eps" in known:
        # A tiny head's output is often near zero, and its norm would magnify rounding 1,000-fold.
        settings["rms_norm_eps"] = 1e-2
    if "is_decoder" in known:
        settings["is_decoder"] = True
    for key, value in known.items():
        if isinstance(value, PretrainedConfig):
            settings[key] = {"model_type": value.model_type} | tiny_settings(value, width)
        elif key.endswith(("_token_id", "_index")) and isinstance(value, int) and value > 3:
            settings[key] = 3 if key.startswith(("pad", "bos", "eos")) else value
        elif isinstance(value, list | tuple) and len(value) == _layer_count(default):
            kinds = [x for index, x in enumerate(value) if x not in value[:index]]
            settings[key] = [kinds[index % len(kinds)] for index in range(LAYERS)]
    special = _SPECIAL.get(default.model_type, {})
    return settings | (special(width) if callable(special) else special)


def _layer_count(config):
    return getattr(config, "num_hidden_layers", None)


_ALTERNATING = {"sliding_window": WINDOW, "layer_types": tiny.ALTERNATING["layer_types"] * 2}
_SPECIAL = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"initializer_range": 1.0},  # it divides its scales by this
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": lambda width: {"mamba_d_ssm": 2 * width},
    "gemma3n_text": {"num_kv_shared_layers": 2, "laurel_rank": 4},
    "gemma4_text": {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "longcat_flash": lambda width: {"head_dim": width // HEADS // 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 2 * HEADS},
    "qwen2_moe": {"use_sliding_window": True, **_ALTERNATING},
    "smollm3": {"use_sliding_window": True, **_ALTERNATING},
    "reformer": lambda width: {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * LAYERS,
        "feed_forward_size": width,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": lambda width: {"attention_hidden_size": 2 * width, "attention_head_dim": width // 2},
    "zamba2": lambda width: {"attention_hidden_size": 2 * width, "attention_head_dim": width // 2},
    "zaya": {"num_experts_per_tok": 1},
}
