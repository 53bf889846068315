//! Which tensors a model has, what its file calls them, and how it stores them.

use super::names::Names;
use super::weights::HeadOrder;

/// What only some models have.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// On every matrix of the feed-forward network, a router included.
    pub mlp_bias: bool,
    /// A score for each head that takes part in the softmax, and has no value.
    pub sinks: bool,
    /// A projection that gates each head's result.
    pub head_gates: bool,
    /// A bias that sways which experts are chosen, but not their weights.
    pub choice_bias: bool,
    /// The experts and the MLP beside them each have norms of their own, as has the router.
    /// Otherwise that MLP is a shared expert, with a gate.
    pub separate_experts: bool,
    /// Norms on each query head and key head.
    pub head_norms: bool,
    /// Real weights have shown that an int8 cache suits its keys, in spite of those norms.
    pub keys_suit_int8: bool,
    /// Norms on the inputs of `output` and `down`.
    pub sub_norms: bool,
    /// Norms on the results of `output` and `down`.
    pub post_norms: bool,
    /// A factor on the residual stream at each layer's end.
    pub layer_scalar: bool,
    /// `down` and the per-layer projections lose too much at 4 bits.
    pub sensitive_outputs: bool,
}

impl Features {
    pub const NONE: Self = Self {
        qkv_bias: false,
        output_bias: false,
        mlp_bias: false,
        sinks: false,
        head_gates: false,
        choice_bias: false,
        separate_experts: false,
        head_norms: false,
        keys_suit_int8: false,
        sub_norms: false,
        post_norms: false,
        layer_scalar: false,
        sensitive_outputs: false,
    };
}

/// How the seven projections of a layer are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projections {
    /// As their type says, times an optional `.scale`.
    Plain,
    /// Citric's trit5 or int8, times `.scale`. The file is trusted for lengths, not shapes.
    Citric,
    /// Floats that BitNet rounds to ternary.
    Masters,
    /// Four rows a byte, times `.weight_scale` or divided by it.
    Packed { divide: bool },
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub names: Names,
    /// Goes before each name but the head's.
    pub prefix: &'static str,
    pub features: Features,
    pub projections: Projections,
    /// Whether the embedding serves as the head when the file has none.
    pub tied: bool,
    /// Whether the model was saved without its head, as those for embeddings are.
    pub is_headless: bool,
    /// Added to every norm's weights.
    pub norm_offset: f32,
    /// Whether Q and K have RoPE's pairs side by side.
    pub interleaved: bool,
    /// Whether stacked experts have their rows of gate and up in turn, and floats transposed.
    pub alternating_experts: bool,
    pub delta_net: DeltaNetLayout,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaNetLayout {
    /// Whether a rate of decay `r` is stored as `ln r`. Otherwise it is stored as `-r`.
    pub log_rates: bool,
    pub order: HeadOrder,
    /// Of the columns of an output projection that is stored rotated.
    pub rotated_order: HeadOrder,
}

impl DeltaNetLayout {
    pub const HF: Self =
        Self { log_rates: true, order: HeadOrder::Grouped, rotated_order: HeadOrder::Grouped };
}
