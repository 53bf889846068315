//! Visits each matrix of a model with its role, and puts the result in its place.

use std::convert::Infallible;

use super::role::{Projection, Role};
use super::weights::*;
use crate::Tensor;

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
        let bridge = self.bridge.map(|bridge| {
            Ok(Bridge {
                embedding_norm: bridge.embedding_norm,
                state_norm: bridge.state_norm,
                input: convert(Role::DraftInput, bridge.input)?,
                output: bridge.output.map(|it| convert(Role::DraftOutput, it)).transpose()?,
                clusters: bridge.clusters,
            })
        });
        let bridge = bridge.transpose()?;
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
            bridge,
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
    fn try_map<N, E>(self, convert: &mut Convert<M, N, E>) -> Result<Layer<N>, E> {
        Ok(Layer {
            mixer: match self.mixer {
                Mixer::Attention(attention) => Mixer::Attention(attention.try_map(convert)?),
                Mixer::DeltaNet(delta_net) => Mixer::DeltaNet(delta_net.try_map(convert)?),
                Mixer::Convolution(convolution) => {
                    Mixer::Convolution(convolution.try_map(convert)?)
                }
            },
            ffn: match self.ffn {
                Ffn::Experts(experts) => Ffn::Experts(experts.try_map(convert)?),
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
            sinks: self.sinks,
            head_gates: self
                .head_gates
                .map(|gates| convert(Projection::HeadGates, gates))
                .transpose()?,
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
            value: self.value.map(|value| convert(Projection::Value, value)).transpose()?,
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

impl<M> Convolution<M> {
    fn try_map<N, E>(self, convert: &mut Convert<M, N, E>) -> Result<Convolution<N>, E> {
        Ok(Convolution {
            norm: self.norm,
            input: convert(Projection::ConvInput, self.input)?,
            taps: self.taps,
            output: convert(Projection::ConvOutput, self.output)?,
            post_norm: self.post_norm,
        })
    }
}

impl<M> Experts<M> {
    fn try_map<N, E>(self, convert: &mut Convert<M, N, E>) -> Result<Experts<N>, E> {
        let Router { norm, logits, choice_bias, scales } = self.router;
        let logits = convert(Projection::Router, logits)?;
        let experts = self.experts.into_iter().enumerate().map(|(index, expert)| {
            Ok(Expert {
                gate: convert(Projection::ExpertGate(index), expert.gate)?,
                up: convert(Projection::ExpertUp(index), expert.up)?,
                down: convert(Projection::ExpertDown(index), expert.down)?,
            })
        });
        Ok(Experts {
            sizes: self.sizes,
            norm: self.norm,
            router: Router { norm, logits, choice_bias, scales },
            experts: experts.collect::<Result<_, _>>()?,
            sum_norm: self.sum_norm,
            shared: self.shared.map(|shared| shared.try_map(convert)).transpose()?,
            shared_gate: self.shared_gate,
            post_norm: self.post_norm,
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
