//! A model's weights by their place in the transformer, generic over the type of a matrix.

use super::config::{DeltaNetConfig, ExpertsConfig};
use crate::Tensor;

/// The `w` of `w * n(x)`. Where a family stores `w - 1`, the 1 has been added.
pub type Norm = Vec<f32>;

#[derive(Clone, Debug)]
pub struct Weights<M> {
    pub embedding: Tensor,
    pub head: Tensor,
    pub final_norm: Norm,
    pub per_layer: Option<PerLayerInputs<M>>,
    pub layers: Vec<Layer<M>>,
    pub bridge: Option<Bridge<M>>,
}

/// What joins a draft head's layers to the model that it drafts for.
#[derive(Clone, Debug)]
pub struct Bridge<M> {
    /// On a token's embedding, and on the state that chose the token.
    pub embedding_norm: Option<Norm>,
    pub state_norm: Option<Norm>,
    /// From those two, side by side, to the residual stream.
    pub input: Linear<M>,
    /// From the normed result back to the target's width, if the widths differ.
    pub output: Option<Linear<M>>,
    pub clusters: Option<Clusters>,
}

#[derive(Clone, Debug)]
pub struct Clusters {
    /// `[clusters, hidden]`
    pub centroids: Vec<f32>,
    /// `[clusters, vocab / clusters]`
    pub tokens: Vec<u32>,
    /// How many clusters are scored.
    pub used: usize,
}

/// What makes the embedding that each layer gets of its own.
#[derive(Clone, Debug)]
pub struct PerLayerInputs<M> {
    /// `[vocab, layers * per_layer_input_size]`
    pub table: Tensor,
    pub projection: Linear<M>,
    pub norm: Norm,
}

#[derive(Clone, Debug)]
pub struct Linear<M> {
    pub weight: M,
    pub bias: Option<Vec<f32>>,
}

/// The mixer and then the feed-forward network each read the residual stream and add to it.
#[derive(Clone, Debug)]
pub struct Layer<M> {
    pub mixer: Mixer<M>,
    pub ffn: Ffn<M>,
    pub per_layer: Option<PerLayerGate<M>>,
    /// Multiplies the residual stream at the layer's end.
    pub scalar: Option<f32>,
}

/// The half of a layer in which a token sees those before it.
#[derive(Clone, Debug)]
pub enum Mixer<M> {
    Attention(Attention<M>),
    DeltaNet(DeltaNet<M>),
    Convolution(Convolution<M>),
}

/// The half of a layer that works on each token alone.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a model has only one for each layer")]
pub enum Ffn<M> {
    Mlp(Mlp<M>),
    Experts(Experts<M>),
}

#[derive(Clone, Debug)]
pub struct Attention<M> {
    /// On the input.
    pub norm: Norm,
    pub query: Linear<M>,
    /// On each query head.
    pub query_norm: Option<Norm>,
    /// Absent in a layer that reads another's cache.
    pub key_value: Option<KeyValue<M>>,
    /// For each head, a score that takes part in its softmax and has no value.
    pub sinks: Option<Vec<f32>>,
    /// A row for each head, whose sigmoid multiplies that head's result.
    pub head_gates: Option<Linear<M>>,
    /// On the joined heads, before `output`.
    pub sub_norm: Option<Norm>,
    pub output: Linear<M>,
    /// On the result of `output`, before it joins the residual stream.
    pub post_norm: Option<Norm>,
}

/// What makes the keys and values that a layer caches.
#[derive(Clone, Debug)]
pub struct KeyValue<M> {
    pub key: Linear<M>,
    /// On each key head.
    pub key_norm: Option<Norm>,
    /// Absent where the values are the keys, as they are before their norm and RoPE.
    pub value: Option<Linear<M>>,
}

/// `output(c * convolution(b * z))`, with `[b; c; z] = input(x)`
#[derive(Clone, Debug)]
pub struct Convolution<M> {
    /// On the input.
    pub norm: Norm,
    pub input: Linear<M>,
    /// `[taps, hidden]`, oldest position first.
    pub taps: Vec<f32>,
    pub output: Linear<M>,
    /// On the result of `output`, before it joins the residual stream.
    pub post_norm: Option<Norm>,
}

/// Gated DeltaNet, which keeps a matrix for each value head in place of keys and values.
#[derive(Clone, Debug)]
pub struct DeltaNet<M> {
    pub sizes: DeltaNetConfig,
    /// On the input.
    pub norm: Norm,
    /// All queries, then all keys, then all values.
    pub qkv: Linear<M>,
    /// `[taps, channels]`, oldest position first.
    pub convolution: Vec<f32>,
    /// A token writes with the strength `sigmoid(beta(x))`.
    pub beta: Linear<M>,
    /// It first multiplies the state by `exp(-decay_rates * softplus(alpha(x)))`.
    pub alpha: Linear<M>,
    pub decay_rates: Vec<f32>,
    /// On each value head's result, which `silu(gate(x))` then multiplies.
    pub head_norm: Norm,
    pub gate: Linear<M>,
    /// Of the value heads in all of the above.
    pub order: HeadOrder,
    pub output: Linear<M>,
    /// Of the value heads in the columns of `output`.
    pub output_order: HeadOrder,
}

/// How value heads are numbered, where each key head serves several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Those of a key head are neighbours.
    Grouped,
    /// The first of every key head, then the second of every one, and so on.
    Tiled,
}

impl HeadOrder {
    /// The number of a key head's `member`th value head.
    pub fn value_head(self, sizes: &DeltaNetConfig, key_head: usize, member: usize) -> usize {
        match self {
            Self::Grouped => key_head * sizes.group() + member,
            Self::Tiled => member * sizes.key_heads + key_head,
        }
    }
}

/// `down(activation(gate(x)) * up(x))`
#[derive(Clone, Debug)]
pub struct Mlp<M> {
    /// On the input.
    pub norm: Norm,
    pub gate: Linear<M>,
    pub up: Linear<M>,
    /// On the gated product, before `down`.
    pub sub_norm: Option<Norm>,
    pub down: Linear<M>,
    /// On the result of `down`, before it joins the residual stream.
    pub post_norm: Option<Norm>,
}

/// `Σ weight * expert(x)`, over the few experts that a router chooses for the token.
#[derive(Clone, Debug)]
pub struct Experts<M> {
    pub sizes: ExpertsConfig,
    /// On the experts' input.
    pub norm: Norm,
    pub router: Router<M>,
    pub experts: Vec<Expert<M>>,
    /// On the sum.
    pub sum_norm: Option<Norm>,
    /// An MLP that every token passes, and whose result is added to the sum.
    pub shared: Option<Mlp<M>>,
    /// The sigmoid of its product with the normed input multiplies that result.
    pub shared_gate: Option<Vec<f32>>,
    /// On the total, before it joins the residual stream.
    pub post_norm: Option<Norm>,
}

#[derive(Clone, Debug)]
pub struct Router<M> {
    /// On the input.
    pub norm: Norm,
    /// A row for each expert. It stays in floats, since a rounding can change the choice.
    pub logits: Linear<M>,
    /// Added to the scores to choose the experts, but not to weigh them.
    pub choice_bias: Option<Vec<f32>>,
    /// A factor on each expert's weight.
    pub scales: Option<Vec<f32>>,
}

/// `down(activation(gate(x)) * up(x))`
#[derive(Clone, Debug)]
pub struct Expert<M> {
    pub gate: Linear<M>,
    pub up: Linear<M>,
    pub down: Linear<M>,
}

/// What mixes a layer's own embedding into the residual stream.
#[derive(Clone, Debug)]
pub struct PerLayerGate<M> {
    pub gate: Linear<M>,
    pub projection: Linear<M>,
    pub norm: Norm,
}

impl<M> Layer<M> {
    /// Whether a norm stands between the output projections and the residual stream.
    pub fn norms_outputs(&self) -> bool {
        let (Ffn::Mlp(Mlp { post_norm, .. }) | Ffn::Experts(Experts { post_norm, .. })) = &self.ffn;
        post_norm.is_some()
    }

    /// Whether a bias or a norm's weights can make a few of a key's coordinates dwarf the rest.
    pub fn has_uneven_keys(&self) -> bool {
        let Mixer::Attention(Attention { key_value, .. }) = &self.mixer else { return false };
        key_value.as_ref().is_some_and(|own| own.key_norm.is_some() || own.key.bias.is_some())
    }
}
