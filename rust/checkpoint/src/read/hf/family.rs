//! The model families, as Hugging Face's files spell them.

use crate::model::layout::{Names, Parts};
use crate::read::source::Entries;
use crate::{Error, Result};

pub struct Family {
    pub name: &'static str,
    pub names: Names,
    pub parts: Parts,
    pub windows: Windows,
    /// Whether the last layer has no window, whatever the config says.
    pub ends_global: bool,
    pub norm_offset: f32,
    /// Whether embeddings are multiplied by the root of their width.
    pub scaled_embedding: bool,
    /// Whether value heads pass through a norm, and scores go unscaled.
    pub normed_attention: bool,
    /// What `transformers` assumes for the keys that a config leaves out.
    pub defaults: &'static str,
}

/// Which layers have a window, when the config has no `layer_types`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Windows {
    Never,
    Always,
    /// Those from `max_window_layers` on, if `use_sliding_window`.
    Upper,
    /// All but every `sliding_window_pattern`th, with a RoPE of their own.
    Periodic,
}

const LLAMA_NAMES: Names = Names {
    embedding: "embed_tokens",
    head: "lm_head",
    final_norm: "norm",
    per_layer_table: "embed_tokens_per_layer",
    per_layer_input_projection: "per_layer_model_projection",
    per_layer_input_norm: "per_layer_projection_norm",
    layers: "layers",
    attention_norm: "input_layernorm",
    query: "self_attn.q_proj",
    key: "self_attn.k_proj",
    value: "self_attn.v_proj",
    query_norm: "self_attn.q_norm",
    key_norm: "self_attn.k_norm",
    attention_sub_norm: "self_attn.attn_sub_norm",
    output: "self_attn.o_proj",
    post_attention_norm: "post_attention_layernorm",
    mlp_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    mlp_sub_norm: "mlp.ffn_sub_norm",
    down: "mlp.down_proj",
    post_mlp_norm: "post_feedforward_layernorm",
    per_layer_gate: "per_layer_input_gate",
    per_layer_projection: "per_layer_projection",
    per_layer_norm: "post_per_layer_input_norm",
    scalar: "layer_scalar",
};

const LLAMA: Family = Family {
    name: "llama",
    names: LLAMA_NAMES,
    parts: Parts::LLAMA,
    windows: Windows::Never,
    ends_global: false,
    norm_offset: 0.0,
    scaled_embedding: false,
    normed_attention: false,
    defaults: r#"{"max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2}"#,
};

const MISTRAL: Family = Family {
    name: "mistral",
    windows: Windows::Always,
    defaults: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8,
        "sliding_window": 4096, "bos_token_id": 1, "eos_token_id": 2}"#,
    ..LLAMA
};

const QWEN2: Family = Family {
    name: "qwen2",
    parts: Parts::QWEN2,
    windows: Windows::Upper,
    defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
    ..LLAMA
};

const QWEN3: Family = Family {
    name: "qwen3",
    parts: Parts::QWEN3,
    defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
        "head_dim": 128}"#,
    ..QWEN2
};

const BITNET: Family = Family {
    name: "bitnet",
    parts: Parts::BITNET,
    defaults: r#"{"max_position_embeddings": 2048, "hidden_act": "relu2", "rope_theta": 500000,
        "rms_norm_eps": 1e-5, "num_key_value_heads": 5, "bos_token_id": 128000, "eos_token_id": 128001}"#,
    ..LLAMA
};

/// 1bitLLM's reproductions, which call themselves Llama and hold master weights.
const BITNET_1BITLLM: Family = Family {
    name: "bitnet",
    names: Names {
        attention_sub_norm: "self_attn.inner_attn_ln",
        mlp_sub_norm: "mlp.ffn_layernorm",
        ..LLAMA_NAMES
    },
    parts: Parts::BITNET,
    ..LLAMA
};

const GEMMA3: Family = Family {
    name: "gemma3",
    names: Names { mlp_norm: "pre_feedforward_layernorm", ..LLAMA_NAMES },
    parts: Parts::GEMMA3,
    windows: Windows::Periodic,
    ends_global: false,
    norm_offset: 1.0,
    scaled_embedding: true,
    normed_attention: false,
    defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6,
        "tie_word_embeddings": true, "bos_token_id": 2, "eos_token_id": 1}"#,
};

const GEMMA4: Family = Family {
    name: "gemma4",
    parts: Parts::GEMMA4,
    ends_global: true,
    norm_offset: 0.0,
    normed_attention: true,
    defaults: r#"{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256,
        "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
        "sliding_window": 512, "tie_word_embeddings": true, "bos_token_id": 2, "eos_token_id": 1,
        "rope_parameters": {"full_attention":
            {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    ..GEMMA3
};

pub fn find(model_type: &str, entries: &Entries) -> Result<&'static Family> {
    Ok(match model_type {
        "llama" if has_masters(entries) => &BITNET_1BITLLM,
        "llama" => &LLAMA,
        "mistral" => &MISTRAL,
        "qwen2" => &QWEN2,
        "qwen3" => &QWEN3,
        "bitnet" => &BITNET,
        "gemma3" | "gemma3_text" => &GEMMA3,
        "gemma4" | "gemma4_text" => &GEMMA4,
        _ => return Err(Error::unknown_architecture(model_type)),
    })
}

pub fn has_masters(entries: &Entries) -> bool {
    entries.keys().any(|name| name.contains(BITNET_1BITLLM.names.attention_sub_norm))
}

pub fn is_citric(entries: &Entries) -> bool {
    entries.keys().any(|name| name.ends_with("_proj.scale"))
}

/// Whether a tensor serves images or sound, or is a table that the config gives anyway.
pub fn is_unused(name: &str) -> bool {
    const OTHER_SENSES: [&str; 5] = [
        "vision_tower.",
        "audio_tower.",
        "multi_modal_projector.",
        "embed_vision.",
        "embed_audio.",
    ];
    let part = name.strip_prefix("model.").unwrap_or(name);
    OTHER_SENSES.iter().any(|sense| part.starts_with(sense))
        || name.ends_with("rotary_emb.inv_freq")
}

/// What goes before the text model's names, and the head's name.
pub fn prefix_and_head(entries: &Entries) -> (&'static str, &'static str) {
    let nested =
        [("model.language_model.", "lm_head"), ("language_model.model.", "language_model.lm_head")];
    let is_used = |prefix: &str| entries.keys().any(|name| name.starts_with(prefix));
    // A model that was saved without its head has no prefix.
    let plain = if is_used("layers.") { "" } else { "model." };
    nested.into_iter().find(|(prefix, _)| is_used(prefix)).unwrap_or((plain, "lm_head"))
}
