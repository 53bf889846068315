//! What the transformer needs to know of a model. Fields name features, not families.

use serde::Serialize;

use super::role::Role;
use super::rope::Rope;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Config {
    /// The family's name, for people: nothing branches on it.
    pub architecture: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The most positions that the model was made for.
    pub context: usize,
    pub layers: Vec<LayerConfig>,
    pub ropes: Vec<Rope>,
    pub norm_eps: f32,
    /// Multiplies a token's row of the embedding table.
    pub embedding_scale: f32,
    /// Multiplies the product of a query and a key.
    pub attention_scale: f32,
    /// Multiplies whatever a layer adds to the residual stream.
    pub residual_scale: f32,
    /// Multiplies the logits, before any soft cap.
    pub logit_scale: f32,
    pub activation: Activation,
    /// Whether each value head passes through a norm that has no weight.
    pub value_norm: bool,
    /// Whether each query head is followed by as many rows that gate its result.
    pub attention_gate: bool,
    pub query_growth: Option<QueryGrowth>,
    pub logit_softcap: Option<f32>,
    /// Width of the embedding that each layer gets of its own.
    pub per_layer_input_size: Option<usize>,
    pub token_rounding: Option<TokenRounding>,
    pub bos_token: Option<u32>,
    /// Whether prompts must start with `bos_token`, even if the tokenizer's files do not add it.
    pub needs_bos: bool,
    pub stop_tokens: Vec<u32>,
    /// Tokens that must never be sampled.
    pub suppressed_tokens: Vec<u32>,
    /// Set if these layers are no model of their own, but draft from another's final states.
    pub draft_head: Option<DraftHeadKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum DraftHeadKind {
    /// A further layer of its target, with keys and values of its own and the target's head.
    MultiToken,
    /// Layers that read their target's keys and values, and have a head of their own.
    Assistant {
        /// The target's hidden size.
        target_size: usize,
        clusters: Option<ClustersConfig>,
    },
}

/// A head that scores only the tokens of its best few clusters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct ClustersConfig {
    pub count: usize,
    pub used: usize,
}

impl Config {
    /// The config for sequences of at most `context` positions, which LongRoPE depends on.
    pub fn within(&self, context: usize) -> Self {
        Self { ropes: self.ropes.iter().map(|rope| rope.within(context)).collect(), ..self.clone() }
    }

    /// The share of tokens that meet a matrix, on average.
    pub fn share_of_tokens(&self, role: Role) -> f64 {
        match role.layer().and_then(|index| self.layers[index].experts) {
            Some(experts) if role.is_expert() => experts.used as f64 / experts.count as f64,
            _ => 1.0,
        }
    }
}

/// Only attention reads the fields from `heads` to `kv_source`, but a convolution has a `window` too.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct LayerConfig {
    pub mixer: MixerKind,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Position `p` sees `p - window + 1 ..= p`.
    pub window: Option<usize>,
    /// An index into [`Config::ropes`], unless the layer leaves queries and keys unrotated.
    pub rope: Option<usize>,
    /// Whether one projection gives both the keys and the values.
    pub keys_as_values: bool,
    /// The earlier layer whose keys and values this one reads, having none of its own.
    pub kv_source: Option<usize>,
    /// Of the MLP that every token passes. It is 0 in a layer that has only experts.
    pub mlp_size: usize,
    pub experts: Option<ExpertsConfig>,
}

impl LayerConfig {
    /// The rows of the query, key and value projections.
    pub fn attention_rows(&self, has_gate: bool) -> [usize; 3] {
        let queries = self.heads * (1 + usize::from(has_gate));
        [queries, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum MixerKind {
    Attention,
    DeltaNet(DeltaNetConfig),
    /// A short convolution, which sees as many positions as it has taps.
    Convolution {
        taps: usize,
    },
}

impl MixerKind {
    /// The [`LayerConfig::window`] of such a layer, given the one that attention would have.
    pub(crate) fn window(self, attention: Option<usize>) -> Option<usize> {
        if let Self::Convolution { taps } = self { Some(taps) } else { attention }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ExpertsConfig {
    pub count: usize,
    /// How many each token passes.
    pub used: usize,
    /// The width of each.
    pub size: usize,
    pub scores: Scores,
    /// Whether the chosen experts' scores are divided by their sum, to give their weights.
    pub normalized: bool,
    /// Multiplies the weights.
    pub scale: f32,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Scores {
    Softmax,
    Sigmoid,
}

/// Multiplies queries by `1 + rate * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct QueryGrowth {
    pub rate: f32,
    pub period: usize,
}

impl QueryGrowth {
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.rate * ((position / self.period) as f32).ln_1p()
    }
}

/// The sizes of a Gated DeltaNet layer. Each key head has a query, and serves several value heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct DeltaNetConfig {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The positions that the convolution sees, its own included.
    pub taps: usize,
}

impl DeltaNetConfig {
    /// Value heads for each key head.
    pub fn group(&self) -> usize {
        self.value_heads / self.key_heads
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// All queries, keys and values.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_width()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Silu,
    GeluTanh,
    ReluSquared,
    /// `g * sigmoid(slope * g) * (clamp(up, -limit, limit) + shift)`, with `g = min(gate, limit)`
    Clamped {
        limit: f32,
        slope: f32,
        shift: f32,
    },
}

/// The model was trained with each projection's input rounded to int8, under one scale a token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct TokenRounding {
    /// The least value that a token's largest magnitude is taken to have.
    pub floor: f32,
    /// Whether the rounding defines the model, so that the reference mode applies it too.
    pub in_reference: bool,
}

impl TokenRounding {
    pub(crate) const BITNET: Self = Self { floor: 1e-5, in_reference: true };
    pub(crate) const CITRIC: Self = Self { floor: 1e-8, in_reference: false };
}
