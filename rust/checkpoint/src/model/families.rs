//! The model families: one table, which holds what their files leave unsaid.
//!
//! An entry states how a family differs from Llama. Nothing else branches on a family's name.

use super::config::{Activation, Config, Scores};
use super::family::{Family, Gguf, Hf, Multipliers, PartialRope, Windows};
use super::layout::Features;
use super::names::{ExpertNames, Names};
use crate::{Error, Result};

const LLAMA: Family = Family {
    name: "llama",
    features: Features::NONE,
    windows: Windows::Never,
    local_rope: false,
    global_rope: true,
    no_rope_period: None,
    partial_rope: PartialRope::Refused,
    attention_period: None,
    convolutions: false,
    attention_gate: false,
    experts: None,
    activation: None,
    scaled_embedding: false,
    normed_attention: false,
    multipliers: Multipliers::None,
    needs_bos: false,
    hf: Hf {
        model_types: &["llama"],
        marker: None,
        names: Names::HF,
        master_weights: false,
        norm_offset: 0.0,
        ends_global: false,
        adjusts_mlp: false,
        alternating_experts: false,
        defaults: r#"{"max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2}"#,
    },
    gguf: Gguf {
        architectures: &["llama"],
        names: Names::GGUF,
        rotations: false,
        interleaved: true,
        activation: Activation::Silu,
        rope_theta: 1e4,
        yarn_truncate: true,
        rope_switch: None,
        infer: |_, _| {},
    },
};

const GEMMA3: Family = Family {
    name: "gemma3",
    features: Features {
        head_norms: true,
        keys_suit_int8: true,
        post_norms: true,
        ..Features::NONE
    },
    windows: Windows::AllButEvery(6),
    local_rope: true,
    scaled_embedding: true,
    needs_bos: true,
    hf: Hf {
        model_types: &["gemma3", "gemma3_text"],
        names: Names { mlp_norm: "pre_feedforward_layernorm", ..Names::HF },
        norm_offset: 1.0,
        defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
            "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072, "query_pre_attn_scalar": 256, "sliding_window": 4096,
            "rope_theta": 1e6, "tie_word_embeddings": true, "bos_token_id": 2, "eos_token_id": 1}"#,
        ..LLAMA.hf
    },
    gguf: Gguf {
        architectures: &["gemma3"],
        interleaved: false,
        activation: Activation::GeluTanh,
        rope_theta: 1e6,
        infer: infer_gemma3_scale,
        ..LLAMA.gguf
    },
    ..LLAMA
};

/// The architecture of Gemma 4's assistant, whose layers are that family's.
pub const GGUF_ASSISTANT: &str = "gemma4-assistant";

const GEMMA4: Family = Family {
    name: "gemma4",
    features: Features {
        keys_suit_int8: false,
        layer_scalar: true,
        sensitive_outputs: true,
        separate_experts: true,
        ..GEMMA3.features
    },
    normed_attention: true,
    experts: Some(Scores::Softmax),
    hf: Hf {
        model_types: &["gemma4", "gemma4_text"],
        names: Names {
            experts: ExpertNames { router: "router.proj", prefix: "experts.", ..Names::HF.experts },
            ..GEMMA3.hf.names
        },
        norm_offset: 0.0,
        ends_global: true,
        defaults: r#"{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
            "sliding_window": 512, "tie_word_embeddings": true, "bos_token_id": 2,
            "eos_token_id": 1, "enable_moe_block": false, "rope_parameters": {"full_attention": {
                "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6
            }}}"#,
        ..GEMMA3.hf
    },
    gguf: Gguf { architectures: &["gemma4"], infer: LLAMA.gguf.infer, ..GEMMA3.gguf },
    ..GEMMA3
};

const QWEN3: Family = Family {
    name: "qwen3",
    features: Features { head_norms: true, ..Features::NONE },
    windows: Windows::Upper,
    hf: Hf {
        model_types: &["qwen3"],
        defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096,
            "max_window_layers": 28, "head_dim": 128}"#,
        ..LLAMA.hf
    },
    gguf: Gguf { architectures: &["qwen3"], interleaved: false, ..LLAMA.gguf },
    ..LLAMA
};

const QWEN3_5: Family = Family {
    name: "qwen3_5",
    features: QWEN3.features,
    partial_rope: PartialRope::Start,
    attention_period: Some(4),
    attention_gate: true,
    hf: Hf {
        model_types: &["qwen3_5", "qwen3_5_text"],
        norm_offset: 1.0,
        defaults: r#"{"vocab_size": 248320, "max_position_embeddings": 32768, "head_dim": 256,
            "num_key_value_heads": 4, "partial_rotary_factor": 0.25,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
            "linear_value_head_dim": 128, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32}"#,
        ..LLAMA.hf
    },
    gguf: Gguf {
        architectures: &["qwen35"],
        names: Names { mlp_norm: "post_attention_norm", ..Names::GGUF },
        rotations: true,
        ..QWEN3.gguf
    },
    ..LLAMA
};

const LFM2: Family = Family {
    name: "lfm2",
    features: QWEN3.features,
    convolutions: true,
    hf: Hf {
        model_types: &["lfm2"],
        names: Names {
            query_norm: "self_attn.q_layernorm",
            key_norm: "self_attn.k_layernorm",
            output: "self_attn.out_proj",
            ..Names::LFM
        },
        adjusts_mlp: true,
        defaults: r#"{"max_position_embeddings": 128000, "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3, "intermediate_size": 12288,
            "block_ffn_dim_multiplier": 1, "tie_word_embeddings": true, "bos_token_id": 1,
            "eos_token_id": 2}"#,
        ..LLAMA.hf
    },
    gguf: Gguf {
        architectures: &["lfm2"],
        names: Names { final_norm: "token_embd_norm", ..Names::GGUF },
        ..QWEN3.gguf
    },
    ..LLAMA
};

/// The first entry that fits a file is taken.
static FAMILIES: &[Family] = &[
    // 1bitLLM's reproductions of BitNet, which call themselves Llama.
    Family {
        name: "bitnet",
        features: Features { sub_norms: true, ..Features::NONE },
        hf: Hf {
            marker: Some("self_attn.inner_attn_ln"),
            names: Names {
                attention_sub_norm: "self_attn.inner_attn_ln",
                mlp_sub_norm: "mlp.ffn_layernorm",
                ..Names::HF
            },
            master_weights: true,
            ..LLAMA.hf
        },
        gguf: Gguf { architectures: &[], ..LLAMA.gguf },
        ..LLAMA
    },
    LLAMA,
    Family {
        name: "mistral",
        windows: Windows::Always,
        hf: Hf {
            model_types: &["mistral"],
            defaults: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8,
                "sliding_window": 4096, "bos_token_id": 1, "eos_token_id": 2}"#,
            ..LLAMA.hf
        },
        gguf: Gguf { architectures: &[], ..LLAMA.gguf },
        ..LLAMA
    },
    Family {
        name: "ministral3",
        windows: Windows::Always,
        hf: Hf {
            model_types: &["ministral3", "mistral3"],
            defaults: r#"{"max_position_embeddings": 262144, "num_key_value_heads": 8,
                "head_dim": 128, "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2}"#,
            ..LLAMA.hf
        },
        gguf: Gguf { architectures: &["mistral3"], ..LLAMA.gguf },
        ..LLAMA
    },
    Family {
        name: "qwen2",
        features: Features { qkv_bias: true, ..Features::NONE },
        windows: Windows::Upper,
        hf: Hf {
            model_types: &["qwen2"],
            defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096,
                "max_window_layers": 28}"#,
            ..LLAMA.hf
        },
        gguf: Gguf { architectures: &["qwen2"], interleaved: false, ..LLAMA.gguf },
        ..LLAMA
    },
    QWEN3,
    Family {
        name: "qwen3_moe",
        experts: Some(Scores::Softmax),
        hf: Hf {
            model_types: &["qwen3_moe"],
            defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096,
                "max_window_layers": 0, "num_key_value_heads": 4, "num_experts": 128,
                "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false}"#,
            ..LLAMA.hf
        },
        gguf: Gguf { architectures: &["qwen3moe"], ..QWEN3.gguf },
        ..QWEN3
    },
    Family {
        name: "maple",
        windows: Windows::AllButEvery(4),
        global_rope: false,
        partial_rope: PartialRope::Start,
        experts: Some(Scores::Softmax),
        activation: Some(Activation::Clamped { limit: 7.0, slope: 1.0, shift: 0.0 }),
        hf: Hf {
            model_types: &["maple"],
            names: Names { embedding: "word_embeddings", ..Names::HF },
            defaults: "{}",
            ..LLAMA.hf
        },
        gguf: Gguf { architectures: &["maple"], ..QWEN3.gguf },
        ..QWEN3
    },
    QWEN3_5,
    Family {
        name: "qwen3_5_moe",
        experts: Some(Scores::Softmax),
        hf: Hf {
            model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
            defaults: r#"{"vocab_size": 248320, "max_position_embeddings": 32768, "head_dim": 256,
                "num_key_value_heads": 2, "partial_rotary_factor": 0.25,
                "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                "linear_value_head_dim": 128, "linear_num_key_heads": 16,
                "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
                "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}"#,
            ..QWEN3_5.hf
        },
        gguf: Gguf { architectures: &["qwen35moe"], rotations: false, ..QWEN3_5.gguf },
        ..QWEN3_5
    },
    Family {
        name: "bitnet",
        features: Features { sub_norms: true, ..Features::NONE },
        hf: Hf {
            model_types: &["bitnet"],
            defaults: r#"{"max_position_embeddings": 2048, "hidden_act": "relu2",
                "rope_theta": 500000, "rms_norm_eps": 1e-5, "num_key_value_heads": 5,
                "bos_token_id": 128000, "eos_token_id": 128001}"#,
            ..LLAMA.hf
        },
        gguf: Gguf {
            architectures: &["bitnet", "bitnet-b1.58", "bitnet-25"],
            interleaved: false,
            infer: infer_bitnet_activation,
            ..LLAMA.gguf
        },
        ..LLAMA
    },
    GEMMA3,
    GEMMA4,
    // The 12B, whose config has other defaults.
    Family {
        experts: None,
        hf: Hf {
            model_types: &["gemma4_unified", "gemma4_unified_text"],
            defaults: r#"{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
                "head_dim": 256, "global_head_dim": 512, "hidden_activation": "gelu_pytorch_tanh",
                "max_position_embeddings": 262144, "sliding_window": 1024,
                "tie_word_embeddings": true, "bos_token_id": 2, "eos_token_id": 1,
                "rope_parameters": {"full_attention": {
                    "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6
                }}}"#,
            ..GEMMA4.hf
        },
        ..GEMMA4
    },
    LFM2,
    Family {
        name: "lfm2_moe",
        features: Features { choice_bias: true, ..LFM2.features },
        experts: Some(Scores::Sigmoid),
        hf: Hf {
            model_types: &["lfm2_moe"],
            adjusts_mlp: false,
            defaults: r#"{"max_position_embeddings": 128000, "num_key_value_heads": 8,
                "rms_norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3, "num_dense_layers": 2,
                "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792,
                "tie_word_embeddings": true, "bos_token_id": 1, "eos_token_id": 2}"#,
            ..LFM2.hf
        },
        gguf: Gguf { architectures: &["lfm2moe"], ..LFM2.gguf },
        ..LFM2
    },
    Family {
        name: "lfm3",
        features: Features { post_norms: true, head_gates: true, ..LFM2.features },
        windows: Windows::Always,
        local_rope: true,
        partial_rope: PartialRope::Proportional,
        hf: Hf {
            model_types: &["lfm3"],
            names: Names::LFM,
            defaults: r#"{"max_position_embeddings": 128000, "num_key_value_heads": 4,
                "head_dim": 128, "rms_norm_eps": 1e-5, "conv_L_cache": 7, "sliding_window": 256,
                "tie_word_embeddings": true, "bos_token_id": 124894, "eos_token_id": 124900,
                "rope_theta": 1e6,
                "rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}}"#,
            ..LLAMA.hf
        },
        gguf: Gguf { architectures: &["lfm3"], ..QWEN3.gguf },
        ..LFM2
    },
    Family {
        name: "gpt_oss",
        features: Features { mlp_bias: true, sinks: true, ..Features::NONE },
        windows: Windows::AllButEvery(2),
        experts: Some(Scores::Softmax),
        activation: Some(Activation::Clamped { limit: 7.0, slope: 1.702, shift: 1.0 }),
        hf: Hf {
            model_types: &["gpt_oss"],
            names: Names {
                experts: ExpertNames { router: "mlp.router", ..Names::HF.experts },
                ..Names::HF
            },
            alternating_experts: true,
            defaults: r#"{"max_position_embeddings": 131072, "num_key_value_heads": 8,
                "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000,
                "attention_bias": true, "num_experts": 128, "num_experts_per_tok": 4,
                "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                    "original_max_position_embeddings": 4096}}"#,
            ..LLAMA.hf
        },
        gguf: Gguf {
            architectures: &["gpt-oss"],
            names: QWEN3_5.gguf.names,
            yarn_truncate: false,
            ..QWEN3.gguf
        },
        ..LLAMA
    },
    Family {
        name: "phi3",
        windows: Windows::Always,
        partial_rope: PartialRope::Start,
        hf: Hf {
            model_types: &["phi3"],
            names: Names { gate_up: Some("mlp.gate_up_proj"), ..Names::HF },
            defaults: r#"{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 32000}"#,
            ..LLAMA.hf
        },
        gguf: Gguf {
            architectures: &["phi3"],
            names: Names { gate_up: Some("ffn_up"), ..Names::GGUF },
            ..QWEN3.gguf
        },
        ..LLAMA
    },
    // BitCPM is one of these. MiniCPM5 is a Llama.
    Family {
        name: "minicpm",
        multipliers: Multipliers::Relative,
        hf: Hf {
            model_types: &["minicpm"],
            defaults: r#"{"max_position_embeddings": 2048, "tie_word_embeddings": true,
                "bos_token_id": 1, "eos_token_id": 2}"#,
            ..LLAMA.hf
        },
        gguf: Gguf { architectures: &["minicpm"], ..LLAMA.gguf },
        ..LLAMA
    },
    Family {
        name: "granite",
        multipliers: Multipliers::Plain,
        hf: Hf { model_types: &["granite"], ..LLAMA.hf },
        gguf: Gguf {
            architectures: &["granite"],
            rope_switch: Some("rope.scaling.finetuned"),
            ..LLAMA.gguf
        },
        ..LLAMA
    },
    Family {
        name: "smollm3",
        windows: Windows::WithoutRope,
        no_rope_period: Some(4),
        hf: Hf {
            model_types: &["smollm3"],
            defaults: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4,
                "rope_theta": 2e6, "tie_word_embeddings": true, "bos_token_id": 128000,
                "eos_token_id": 128001}"#,
            ..LLAMA.hf
        },
        gguf: Gguf { architectures: &["smollm3"], ..LLAMA.gguf },
        ..LLAMA
    },
];

/// Gemma 3 27B scales scores by the root of `hidden / heads`, not of the head's size.
fn infer_gemma3_scale(_: &str, config: &mut Config) {
    const LAYERS_OF_27B: usize = 62;
    if config.layers.len() == LAYERS_OF_27B {
        let width = (config.hidden_size / config.layers[0].heads).max(1);
        config.attention_scale = (width as f32).sqrt().recip();
    }
}

/// BitNet files do not name their activation, and converters file either kind of model under either
/// architecture. Microsoft's 2B4T has squared ReLU and grouped key heads. 1bitLLM's have neither.
fn infer_bitnet_activation(architecture: &str, config: &mut Config) {
    let has_table_of_2b4t = (config.vocab_size, config.hidden_size) == (128_256, 2560);
    let has_grouped_heads = config.layers[0].kv_heads < config.layers[0].heads;
    if has_table_of_2b4t || architecture != "bitnet" && has_grouped_heads {
        config.activation = Activation::ReluSquared;
    }
}

/// Parts of the names of encoders, such as `xlm-roberta`.
const ENCODER_MARKS: [&str; 4] = ["bert", "mpnet", "electra", "t5encoder"];

impl Family {
    /// `has_tensor` says whether the name of some tensor contains a text.
    pub fn of_model_type(name: &str, has_tensor: impl Fn(&str) -> bool) -> Result<&'static Self> {
        Self::find(name, |Self { hf, .. }| {
            hf.model_types.contains(&name) && hf.marker.is_none_or(&has_tensor)
        })
    }

    pub fn of_architecture(name: &str) -> Result<&'static Self> {
        let name = if name == GGUF_ASSISTANT { "gemma4" } else { name };
        Self::find(name, |family| family.gguf.architectures.contains(&name))
    }

    fn find(name: &str, fits: impl Fn(&Self) -> bool) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| fits(family)).ok_or_else(|| {
            if ENCODER_MARKS.iter().any(|mark| name.contains(mark)) {
                let what = format!("the architecture `{name}`, an encoder,");
                let way_out = "only decoders run; for embeddings, try Qwen/Qwen3-Embedding-0.6B";
                return Error::unsupported(what, way_out);
            }
            let known = FAMILIES.iter().filter(|family| family.hf.marker.is_none());
            let mut known = Vec::from_iter(known.map(|family| family.name));
            known.dedup();
            let way_out = format!("the supported ones are {}", known.join(", "));
            Error::unsupported(format!("the architecture `{name}`"), way_out)
        })
    }
}
