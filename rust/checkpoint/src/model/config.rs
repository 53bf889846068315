//! What the transformer needs to know of a model. Fields name features, not families.

use serde::Serialize;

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
    pub logit_softcap: Option<f32>,
    /// Width of the embedding that each layer gets of its own.
    pub per_layer_input_size: Option<usize>,
    pub token_rounding: Option<TokenRounding>,
    pub bos_token: Option<u32>,
    /// Whether prompts must start with `bos_token`, even if the tokenizer's files do not add it.
    pub needs_bos: bool,
    pub stop_tokens: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct LayerConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub mlp_size: usize,
    /// Position `p` sees `p - window + 1 ..= p`.
    pub window: Option<usize>,
    /// An index into [`Config::ropes`], unless the layer leaves queries and keys unrotated.
    pub rope: Option<usize>,
    /// The earlier layer whose keys and values this one reads, having none of its own.
    pub kv_source: Option<usize>,
    /// Takes the place of attention. Of the other fields only `mlp_size` then counts.
    pub delta_net: Option<DeltaNetConfig>,
}

impl LayerConfig {
    /// The rows of the query, key and value projections.
    pub fn attention_rows(&self, has_gate: bool) -> [usize; 3] {
        let queries = self.heads * (1 + usize::from(has_gate));
        [queries, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Silu,
    GeluTanh,
    ReluSquared,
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
