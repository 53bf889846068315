//! A model's weights by their place in the transformer, generic over the type of a matrix.

use std::convert::Infallible;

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

#[derive(Clone, Debug)]
pub struct Layer<M> {
    pub attention_norm: Norm,
    pub query: Linear<M>,
    /// Absent, as `value` and `key_norm` are, in a layer that reads another's cache.
    pub key: Option<Linear<M>>,
    pub value: Option<Linear<M>>,
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    /// On the joined heads, before `output`.
    pub attention_sub_norm: Option<Norm>,
    pub output: Linear<M>,
    /// On the result of `output`, before it joins the residual stream.
    pub post_attention_norm: Option<Norm>,
    pub mlp_norm: Norm,
    pub gate: Linear<M>,
    pub up: Linear<M>,
    /// On the gated product, before `down`.
    pub mlp_sub_norm: Option<Norm>,
    pub down: Linear<M>,
    pub post_mlp_norm: Option<Norm>,
    pub per_layer: Option<PerLayerGate<M>>,
    /// Multiplies the residual stream at the layer's end.
    pub scalar: Option<f32>,
}

/// What mixes a layer's own embedding into the residual stream.
#[derive(Clone, Debug)]
pub struct PerLayerGate<M> {
    pub gate: Linear<M>,
    pub projection: Linear<M>,
    pub norm: Norm,
}

impl<M> Weights<M> {
    /// Converts each matrix but the tables and the head. `f` also gets a name, such as `layers.3.up`.
    pub fn try_map<N, E>(
        self,
        mut f: impl FnMut(&str, M) -> Result<N, E>,
    ) -> Result<Weights<N>, E> {
        let per_layer = match self.per_layer {
            Some(PerLayerInputs { table, projection, norm }) => Some(PerLayerInputs {
                table,
                projection: Linear {
                    weight: f("per_layer.projection", projection.weight)?,
                    bias: projection.bias,
                },
                norm,
            }),
            None => None,
        };
        let layers = self.layers.into_iter().enumerate().map(|(index, layer)| {
            layer.try_map(|name, matrix| f(&format!("layers.{index}.{name}"), matrix))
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
    /// The matrices of [`Weights::try_map`], with their names.
    pub fn matrices(&self) -> Vec<(String, Tensor)> {
        let mut matrices = Vec::new();
        let Ok(_) = self.clone().try_map(|name, matrix| {
            matrices.push((name.into(), matrix));
            Ok::<_, Infallible>(())
        });
        matrices
    }
}

impl<M> Layer<M> {
    fn try_map<N, E>(self, mut f: impl FnMut(&str, M) -> Result<N, E>) -> Result<Layer<N>, E> {
        let mut linear =
            |name, Linear { weight, bias }| Ok(Linear { weight: f(name, weight)?, bias });
        Ok(Layer {
            attention_norm: self.attention_norm,
            query: linear("query", self.query)?,
            key: self.key.map(|key| linear("key", key)).transpose()?,
            value: self.value.map(|value| linear("value", value)).transpose()?,
            query_norm: self.query_norm,
            key_norm: self.key_norm,
            attention_sub_norm: self.attention_sub_norm,
            output: linear("output", self.output)?,
            post_attention_norm: self.post_attention_norm,
            mlp_norm: self.mlp_norm,
            gate: linear("gate", self.gate)?,
            up: linear("up", self.up)?,
            mlp_sub_norm: self.mlp_sub_norm,
            down: linear("down", self.down)?,
            post_mlp_norm: self.post_mlp_norm,
            per_layer: match self.per_layer {
                Some(PerLayerGate { gate, projection, norm }) => Some(PerLayerGate {
                    gate: linear("per_layer.gate", gate)?,
                    projection: linear("per_layer.projection", projection)?,
                    norm,
                }),
                None => None,
            },
            scalar: self.scalar,
        })
    }
}
