//! A model's weights by their place in the transformer, generic over the type of a matrix.

use std::convert::Infallible;

use super::config::DeltaNetConfig;
use super::role::{Projection, Role};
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
}

/// The half of a layer that works on each token alone.
#[derive(Clone, Debug)]
pub enum Ffn<M> {
    Mlp(Mlp<M>),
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
    pub value: Linear<M>,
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

/// What mixes a layer's own embedding into the residual stream.
#[derive(Clone, Debug)]
pub struct PerLayerGate<M> {
    pub gate: Linear<M>,
    pub projection: Linear<M>,
    pub norm: Norm,
}

impl<M> Weights<M> {
    /// Converts each matrix but the tables and the head, in the order in which a token meets them.
    pub fn try_map<N, E>(
        self,
        mut convert: impl FnMut(Role, M) -> Result<N, E>,
    ) -> Result<Weights<N>, E> {
        let mut convert =
            |role, Linear { weight, bias }| Ok(Linear { weight: convert(role, weight)?, bias });
        let per_layer = self.per_layer.map(|PerLayerInputs { table, projection, norm }| {
            let projection = convert(Role::PerLayerInputs, projection)?;
            Ok(PerLayerInputs { table, projection, norm })
        });
        let per_layer = per_layer.transpose()?;
        let layers = self.layers.into_iter().enumerate().map(|(index, layer)| {
            layer.try_map(&mut |projection, linear| {
                convert(Role::Layer { index, projection }, linear)
            })
        });
        Ok(Weights {
            embedding: self.embedding,
            head: self.head,
            final_norm: self.final_norm,
            per_layer,
            layers: layers.collect::<Result<_, _>>()?,
        })
    }
}

impl Weights<Tensor> {
    /// The matrices that [`Weights::try_map`] visits.
    pub fn matrices(&self) -> Vec<(Role, Tensor)> {
        let mut matrices = Vec::new();
        let Ok(_) = self.clone().try_map(|role, matrix| {
            matrices.push((role, matrix));
            Ok::<_, Infallible>(())
        });
        matrices
    }
}

type Convert<'a, M, N, E> = dyn FnMut(Projection, Linear<M>) -> Result<Linear<N>, E> + 'a;

impl<M> Layer<M> {
    /// Whether a norm stands between the output projections and the residual stream.
    pub fn norms_outputs(&self) -> bool {
        let Ffn::Mlp(mlp) = &self.ffn;
        mlp.post_norm.is_some()
            || matches!(self.mixer, Mixer::Attention(Attention { post_norm: Some(_), .. }))
    }

    /// Whether a bias or a norm's weights can make a few of a key's coordinates dwarf the rest.
    pub fn has_uneven_keys(&self) -> bool {
        let Mixer::Attention(Attention { key_value, .. }) = &self.mixer else { return false };
        key_value.as_ref().is_some_and(|own| own.key_norm.is_some() || own.key.bias.is_some())
    }

    fn try_map<N, E>(self, convert: &mut Convert<M, N, E>) -> Result<Layer<N>, E> {
        Ok(Layer {
            mixer: match self.mixer {
                Mixer::Attention(attention) => Mixer::Attention(attention.try_map(convert)?),
                Mixer::DeltaNet(delta_net) => Mixer::DeltaNet(delta_net.try_map(convert)?),
            },
            ffn: match self.ffn {
                Ffn::Mlp(mlp) => Ffn::Mlp(mlp.try_map(convert)?),
            },
            per_layer: self.per_layer.map(|gate| gate.try_map(convert)).transpose()?,
            scalar: self.scalar,
        })
    }
}

impl<M> Attention<M> {
    fn try_map<N, E>(self, convert: &mut Convert<M, N, E>) -> Result<Attention<N>, E> {
        Ok(Attention {
            norm: self.norm,
            query: convert(Projection::Query, self.query)?,
            query_norm: self.query_norm,
            key_value: self.key_value.map(|own| own.try_map(convert)).transpose()?,
            sub_norm: self.sub_norm,
            output: convert(Projection::Output, self.output)?,
            post_norm: self.post_norm,
        })
    }
}

impl<M> KeyValue<M> {
    fn try_map<N, E>(self, convert: &mut Convert<M, N, E>) -> Result<KeyValue<N>, E> {
        Ok(KeyValue {
            key: convert(Projection::Key, self.key)?,
            key_norm: self.key_norm,
            value: convert(Projection::Value, self.value)?,
        })
    }
}

impl<M> DeltaNet<M> {
    fn try_map<N, E>(self, convert: &mut Convert<M, N, E>) -> Result<DeltaNet<N>, E> {
        Ok(DeltaNet {
            sizes: self.sizes,
            norm: self.norm,
            qkv: convert(Projection::DeltaQkv, self.qkv)?,
            gate: convert(Projection::DeltaGate, self.gate)?,
            beta: convert(Projection::DeltaBeta, self.beta)?,
            alpha: convert(Projection::DeltaAlpha, self.alpha)?,
            convolution: self.convolution,
            decay_rates: self.decay_rates,
            head_norm: self.head_norm,
            order: self.order,
            output: convert(Projection::DeltaOutput, self.output)?,
            output_order: self.output_order,
        })
    }
}

impl<M> Mlp<M> {
    fn try_map<N, E>(self, convert: &mut Convert<M, N, E>) -> Result<Mlp<N>, E> {
        Ok(Mlp {
            norm: self.norm,
            gate: convert(Projection::Gate, self.gate)?,
            up: convert(Projection::Up, self.up)?,
            sub_norm: self.sub_norm,
            down: convert(Projection::Down, self.down)?,
            post_norm: self.post_norm,
        })
    }
}

impl<M> PerLayerGate<M> {
    fn try_map<N, E>(self, convert: &mut Convert<M, N, E>) -> Result<PerLayerGate<N>, E> {
        Ok(PerLayerGate {
            gate: convert(Projection::PerLayerGate, self.gate)?,
            projection: convert(Projection::PerLayerOutput, self.projection)?,
            norm: self.norm,
        })
    }
}
