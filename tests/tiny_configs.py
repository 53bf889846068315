"""The configs of the tiny models, with values at which every feature changes the logits."""

VOCAB = 259
WINDOW = 8

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 172,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN2 = _LLAMA | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 224,
    "num_attention_heads": 14,
    "rope_theta": 1e6,
    "sliding_window": WINDOW,
    "use_sliding_window": False,
    "max_window_layers": 1,
    "tie_word_embeddings": True,
}
_QWEN3 = _QWEN2 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 96,
    "num_attention_heads": 4,
    "head_dim": 64,
    "sliding_window": None,
}
# Some pairs keep their speed, some are slowed, and some lie between. Tests run past 32 positions.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 2}
_QWEN35 = {
    "model_type": "qwen3_5_text",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "mtp_num_hidden_layers": 1,
    # A value head's result can be near zero, and its norm would then magnify every rounding.
    "rms_norm_eps": 3e-3,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "eos_token_id": 2,
}
_GEMMA3 = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "rope_local_base_freq": 10000,
    "rope_scaling": None,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 3,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "torch_dtype": "bfloat16",
    "bos_token_id": 2,
    "eos_token_id": [1, 106],
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "vocab_size": VOCAB,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size": 96,
    "hidden_size_per_layer_input": 32,
    "intermediate_size": 192,
    "num_hidden_layers": 8,
    "num_kv_shared_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": None,
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "sliding_window": WINDOW,
    "final_logit_softcapping": 4.0,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
    "use_bidirectional_attention": None,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "bos_token_id": 2,
    "eos_token_id": 1,
}
_GRANITE = _LLAMA | {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_SMOLLM3 = _LLAMA | {
    "architectures": ["SmolLM3ForCausalLM"],
    "model_type": "smollm3",
    "num_hidden_layers": 5,
    "no_rope_layers": [1, 1, 1, 0, 1],
    "no_rope_layer_interval": 4,
    "rope_theta": 5e6,
    "sliding_window": None,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
_MINISTRAL3 = _LLAMA | {
    "architectures": ["Ministral3ForCausalLM"],
    "model_type": "ministral3",
    "head_dim": 32,
    "pad_token_id": 0,
    "max_position_embeddings": 2048,
    "rope_parameters": YARN
    | {"rope_theta": 1e4, "factor": 64.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    | {"llama_4_scaling_beta": 0.3},
}
del _MINISTRAL3["rope_scaling"], _MINISTRAL3["rope_theta"]


def long_rope(pairs, short=None):
    """By default both lists are alike, since `transformers` switches by a sequence's length."""
    long = [1.0 + pair / 2 for pair in range(pairs)]
    return {"type": "longrope", "long_factor": long, "short_factor": short or long}


_PHI3 = _LLAMA | {
    "architectures": ["Phi3ForCausalLM"],
    "model_type": "phi3",
    "intermediate_size": 192,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 32,
    "rope_scaling": long_rope(6),
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
_LFM2 = {
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "block_ff_dim": 250,
    "block_multiple_of": 32,
    "num_hidden_layers": 3,
    "full_attn_idxs": [1],
    "conv_L_cache": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 7,
}
_LISTED_LFM = {key: value for key, value in _LFM2.items() if not key.startswith(("block", "full"))}
_LFM3 = _LISTED_LFM | {
    "architectures": ["Lfm3ForCausalLM"],
    "model_type": "lfm3",
    "intermediate_size": 192,
    "layer_types": ["conv", "full_attention", "sliding_attention"],
    "conv_L_cache": 7,
    "head_dim": 32,
    "sliding_window": WINDOW,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.5,
            "rope_theta": 1e6,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "pad_token_id": 0,
}
del _LFM3["rope_theta"]
_GEMMA4_LARGE = _GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 0,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN3_MOE = (
    _QWEN3
    | _EXPERTS
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }
)
_GPT_OSS = _LLAMA | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "intermediate_size": 64,
    "head_dim": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "attention_bias": True,
    "sliding_window": WINDOW,
    "rope_scaling": YARN | {"truncate": False},
    # Low enough to act.
    "swiglu_limit": 1.5,
}
_TERNARY_LLAMA = _LLAMA | {"hidden_size": 128, "intermediate_size": 224, "num_attention_heads": 4}
_BITNET = _TERNARY_LLAMA | {
    "architectures": ["BitNetForCausalLM"],
    "model_type": "bitnet",
    "hidden_act": "relu2",
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}


def _quantization(**keys):
    return {"quantization_config": {"quant_method": "bitnet", **keys}}


# For each family, its text config and how its projections are stored.
CONFIGS = {
    "llama": (_LLAMA, "float"),
    "llama3": (
        _LLAMA
        | {
            "head_dim": 32,
            "rope_theta": 500000.0,
            "tie_word_embeddings": True,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
        "float",
    ),
    "mistral": (
        _LLAMA
        | {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "head_dim": 24,
            "sliding_window": WINDOW,
        },
        "float",
    ),
    "qwen2": (_QWEN2, "float"),
    "qwen2-window": (_QWEN2 | {"use_sliding_window": True}, "float"),
    "qwen3": (_QWEN3, "float"),
    "qwen3-yarn": (_QWEN3 | {"rope_scaling": YARN}, "float"),
    "qwen3.5": (_QWEN35, "float"),
    "gemma3": (_GEMMA3, "float"),
    "gemma3-multimodal": (
        _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "float",
    ),
    "gemma4": (_GEMMA4, "float"),
    "granite": (_GRANITE, "float"),
    "smollm3": (_SMOLLM3, "float"),
    "ministral3": (_MINISTRAL3, "float"),
    "phi3": (_PHI3, "float"),
    "minicpm": (
        _GRANITE
        | {
            "attention_multiplier": 0.25,
            "rope_scaling": long_rope(8) | {"original_max_position_embeddings": 2048},
        },
        "float",
    ),
    "gemma4-12b": (_GEMMA4_LARGE | {"model_type": "gemma4_unified_text"}, "float"),
    "lfm2": (_LFM2, "float"),
    "lfm3": (_LFM3, "float"),
    "qwen3-moe": (_QWEN3_MOE, "float"),
    "qwen3.5-moe": (
        _QWEN35
        | _EXPERTS
        | {
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": 2,
            "shared_expert_intermediate_size": 32,
        },
        "float",
    ),
    "gemma4-moe": (
        _GEMMA4_LARGE
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
        "float",
    ),
    "lfm2-moe": (
        _LISTED_LFM
        | _EXPERTS
        | {
            "architectures": ["Lfm2MoeForCausalLM"],
            "model_type": "lfm2_moe",
            "intermediate_size": 192,
            "layer_types": ["conv", "full_attention", "conv"],
            "num_dense_layers": 1,
        },
        "float",
    ),
    "gpt-oss": (_GPT_OSS, "float"),
    "bitnet-large": (
        _TERNARY_LLAMA
        | {
            "architectures": ["BitnetForCausalLM"],
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "torch_dtype": "float32",
        },
        "masters",
    ),
    "bitnet-2b4t": (
        _BITNET | _quantization(linear_class="autobitlinear", quantization_mode="offline"),
        "packed",
    ),
    "bitnet-2b4t-masters": (
        _BITNET | _quantization(linear_class="autobitlinear", quantization_mode="online"),
        "masters",
    ),
    "falcon-e": (_TERNARY_LLAMA | _quantization(), "packed-inverse"),
    "citric": (_GEMMA3, "trit5"),
    "citric-int8": (_GEMMA3, "int8"),
}
