//! The ways in which one family of models differs from another.

use super::config::{Activation, Config, LayerConfig, Scores};
use super::layout::Features;
use super::names::Names;
use super::rope::Rope;

pub struct Family {
    /// Shown to users, and part of the names of cached files.
    pub name: &'static str,
    pub features: Features,
    pub windows: Windows,
    /// Whether the layers with a window have a RoPE of their own.
    pub local_rope: bool,
    /// Whether the layers without one have RoPE at all.
    pub global_rope: bool,
    /// Whether every so many layers leaves queries and keys unrotated, and how many that is.
    pub no_rope_period: Option<usize>,
    pub partial_rope: PartialRope,
    /// Whether the layers are Gated DeltaNet but for every so many, and how many that is.
    pub attention_period: Option<usize>,
    /// Whether some layers are short convolutions.
    pub convolutions: bool,
    pub attention_gate: bool,
    /// How its routers score experts, if it can have any.
    pub experts: Option<Scores>,
    /// The one that it always has, whatever its files name.
    pub activation: Option<Activation>,
    /// Whether embeddings are multiplied by the root of their width.
    pub scaled_embedding: bool,
    /// Whether value heads pass through a norm, and scores go unscaled.
    pub normed_attention: bool,
    pub multipliers: Multipliers,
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
    /// Whether the config gives the MLP's width as 1.5 times what it is, before rounding.
    pub adjusts_mlp: bool,
    /// See [`Layout`](super::layout::Layout).
    pub alternating_experts: bool,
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
    /// For files without `rope.scaling.yarn_truncate`.
    pub yarn_truncate: bool,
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
    /// All but every so many, unless `sliding_window_pattern` gives another period.
    AllButEvery(usize),
}

/// What a `partial_rotary_factor` below 1 means, unless the RoPE's type is "proportional".
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PartialRope {
    Refused,
    /// The start of each head is turned as if it were a whole one.
    Start,
    /// The same as with that type.
    Proportional,
}

/// How the config gives factors on the embeddings, scores, residual stream and logits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Multipliers {
    None,
    Plain,
    /// In terms of the model's depth and width.
    Relative,
}

impl Windows {
    pub fn period(self) -> Option<usize> {
        match self {
            Self::AllButEvery(period) => Some(period),
            _ => None,
        }
    }
}

impl Family {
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
            activation: self.activation.unwrap_or(Activation::Silu),
            value_norm: self.normed_attention,
            attention_gate: self.attention_gate,
            query_growth: None,
            logit_softcap: None,
            per_layer_input_size: None,
            token_rounding: None,
            bos_token: None,
            needs_bos: self.needs_bos,
            stop_tokens: Vec::new(),
            suppressed_tokens: Vec::new(),
            draft_head: None,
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
