//! The model families: one table, which holds what their files leave unsaid.
//!
//! An entry states how a family differs from Llama. Nothing else branches on a family's name.

use super::config::{Activation, Config, LayerConfig};
use super::layout::Features;
use super::names::Names;
use super::rope::Rope;
use crate::{Error, Result};

pub struct Family {
    /// Shown to users, and part of the names of cached files.
    pub name: &'static str,
    pub features: Features,
    pub windows: Windows,
    /// Whether every so many layers leaves queries and keys unrotated, and how many that is.
    pub no_rope_period: Option<usize>,
    /// Whether RoPE may turn only the start of each head.
    pub partial_rope: bool,
    /// Whether the layers are Gated DeltaNet but for every so many, and how many that is.
    pub attention_period: Option<usize>,
    pub attention_gate: bool,
    /// Whether embeddings are multiplied by the root of their width.
    pub scaled_embedding: bool,
    /// Whether value heads pass through a norm, and scores go unscaled.
    pub normed_attention: bool,
    /// Whether the config gives factors on the embeddings, scores, residual stream and logits.
    pub multipliers: bool,
    /// Whether prompts must start with BOS, even if the tokenizer's files do not add it.
    pub needs_bos: bool,
    pub hf: Hf,
    pub gguf: Gguf,
}

/// How Hugging Face's files spell a family.
pub struct Hf {
    /// The values of `model_type`.
    pub model_types: &'static [&'static str],
    /// Part of a tensor's name that tells the family from a later one of the same `model_type`.
    pub marker: Option<&'static str>,
    pub names: Names,
    /// Whether the projections are floats that must be rounded to ternary, unless the config says
    /// how they are quantised.
    pub master_weights: bool,
    /// Added to every norm's weights.
    pub norm_offset: f32,
    /// Whether the last layer has no window, whatever the config says.
    pub ends_global: bool,
    /// A JSON object of what `transformers` assumes for the keys that a config leaves out.
    pub defaults: &'static str,
}

/// How GGUF files spell a family.
pub struct Gguf {
    /// The values of `general.architecture`. Empty if its files go by another family's.
    pub architectures: &'static [&'static str],
    pub names: Names,
    /// Whether its matrices may be stored rotated, as Ternary Bonsai 2's are.
    pub rotations: bool,
    /// Whether the converter reorders the rows of Q and K, to put RoPE's pairs side by side.
    pub interleaved: bool,
    /// For files that name no activation.
    pub activation: Activation,
    /// For files without `rope.freq_base`.
    pub rope_theta: f32,
    /// A key that, if false, takes RoPE from every layer.
    pub rope_switch: Option<&'static str>,
    /// Sets what only the model's sizes reveal, given the architecture. A file's keys win over it.
    pub infer: fn(&str, &mut Config),
}

/// Which layers have a window, when the file does not list them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Windows {
    Never,
    Always,
    /// Those from `max_window_layers` on, if `use_sliding_window`.
    Upper,
    /// Those without RoPE, if `use_sliding_window`.
    WithoutRope,
    /// All but every so many, unless `sliding_window_pattern` gives another period. They have a
    /// RoPE of their own.
    AllButEvery(usize),
}

impl Windows {
    pub fn period(self) -> Option<usize> {
        match self {
            Self::AllButEvery(period) => Some(period),
            _ => None,
        }
    }
}

const LLAMA: Family = Family {
    name: "llama",
    features: Features::NONE,
    windows: Windows::Never,
    no_rope_period: None,
    partial_rope: false,
    attention_period: None,
    attention_gate: false,
    scaled_embedding: false,
    normed_attention: false,
    multipliers: false,
    needs_bos: false,
    hf: Hf {
        model_types: &["llama"],
        marker: None,
        names: Names::HF,
        master_weights: false,
        norm_offset: 0.0,
        ends_global: false,
        defaults: r#"{"max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2}"#,
    },
    gguf: Gguf {
        architectures: &["llama"],
        names: Names::GGUF,
        rotations: false,
        interleaved: true,
        activation: Activation::Silu,
        rope_theta: 1e4,
        rope_switch: None,
        infer: |_, _| {},
    },
};

const GEMMA3: Family = Family {
    name: "gemma3",
    features: Features { head_norms: true, post_norms: true, ..Features::NONE },
    windows: Windows::AllButEvery(6),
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
    Family {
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
    },
    Family {
        name: "qwen3_5",
        features: Features { head_norms: true, ..Features::NONE },
        partial_rope: true,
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
            interleaved: false,
            ..LLAMA.gguf
        },
        ..LLAMA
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
    Family {
        name: "gemma4",
        features: Features { layer_scalar: true, sensitive_outputs: true, ..GEMMA3.features },
        normed_attention: true,
        hf: Hf {
            model_types: &["gemma4", "gemma4_text"],
            norm_offset: 0.0,
            ends_global: true,
            defaults: r#"{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
                "head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256,
                "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
                "sliding_window": 512, "tie_word_embeddings": true, "bos_token_id": 2,
                "eos_token_id": 1, "rope_parameters": {"full_attention": {
                    "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6
                }}}"#,
            ..GEMMA3.hf
        },
        gguf: Gguf { architectures: &["gemma4"], infer: LLAMA.gguf.infer, ..GEMMA3.gguf },
        ..GEMMA3
    },
    Family {
        name: "granite",
        multipliers: true,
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

impl Family {
    /// `has_tensor` says whether the name of some tensor contains a text.
    pub fn of_model_type(name: &str, has_tensor: impl Fn(&str) -> bool) -> Result<&'static Self> {
        Self::find(name, |Self { hf, .. }| {
            hf.model_types.contains(&name) && hf.marker.is_none_or(&has_tensor)
        })
    }

    pub fn of_architecture(name: &str) -> Result<&'static Self> {
        Self::find(name, |family| family.gguf.architectures.contains(&name))
    }

    fn find(name: &str, fits: impl Fn(&Self) -> bool) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| fits(family)).ok_or_else(|| {
            let known = FAMILIES.iter().filter(|family| family.hf.marker.is_none());
            let known = known.map(|family| family.name).collect::<Vec<_>>().join(", ");
            let way_out = format!("the supported ones are {known}, all without experts");
            Error::unsupported(format!("the architecture `{name}`"), way_out)
        })
    }

    /// The config of a model of these sizes, before its file's other keys are applied.
    pub fn config(&self, sizes: Sizes) -> Config {
        let Sizes { vocab_size, hidden_size, context, layers, ropes } = sizes;
        let score_width = if self.normed_attention { 1 } else { layers[0].head_dim };
        Config {
            architecture: self.name.into(),
            vocab_size,
            hidden_size,
            context,
            layers,
            ropes,
            norm_eps: 1e-6,
            embedding_scale: if self.scaled_embedding { (hidden_size as f32).sqrt() } else { 1.0 },
            attention_scale: (score_width as f32).sqrt().recip(),
            residual_scale: 1.0,
            logit_scale: 1.0,
            activation: Activation::Silu,
            value_norm: self.normed_attention,
            attention_gate: self.attention_gate,
            logit_softcap: None,
            per_layer_input_size: None,
            token_rounding: None,
            bos_token: None,
            needs_bos: self.needs_bos,
            stop_tokens: Vec::new(),
        }
    }
}

/// The fields of a [`Config`] that every file must give.
pub struct Sizes {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub context: usize,
    pub layers: Vec<LayerConfig>,
    pub ropes: Vec<Rope>,
}
