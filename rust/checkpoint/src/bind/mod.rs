//! Gives each of a file's tensors its place in the transformer, and checks its shape.

mod binder;
mod bridge;
mod convolution;
mod delta_net;
mod experts;
pub mod forms;

use self::binder::Binder;
use crate::model::layout::Layout;
use crate::model::names::MlpNames;
use crate::read::source::Entries;
use crate::{
    Attention, Config, Error, Ffn, KeyValue, Layer, LayerConfig, Linear, Mixer, MixerKind, Mlp,
    Norm, PerLayerGate, PerLayerInputs, Result, Tensor, Weights,
};

/// The weights, and how many numbers they hold. A tied head counts once.
pub fn bind(
    entries: Entries,
    config: &Config,
    layout: &Layout,
) -> Result<(Weights<Tensor>, usize)> {
    let mut binder = Binder { entries, config, layout, parameters: 0, last_map: None };
    let weights = binder.weights()?;
    match binder.entries.into_keys().next() {
        Some(name) => Err(Error::UnknownTensor { name, architecture: config.architecture.clone() }),
        None => Ok((weights, binder.parameters)),
    }
}

impl Binder<'_> {
    fn weights(&mut self) -> Result<Weights<Tensor>> {
        let (config, Layout { names, prefix, tied, .. }) = (self.config, self.layout);
        let (vocab, hidden) = (config.vocab_size, config.hidden_size);
        let name = |name: &str| format!("{prefix}{name}");

        let table = name(names.embedding);
        let has = |stem: &str| self.entries.keys().any(|name| is_part_of(stem, name));
        let (has_table, has_head) = (has(&table), has(names.head));
        // A tied model may store its one matrix under either name, or under both.
        let table = if *tied && has_head && !has_table { names.head } else { &table };
        let embedding = self.matrix(table, vocab, hidden)?;
        let head = if *tied && has_table != has_head {
            embedding.clone()
        } else {
            self.matrix(names.head, vocab, hidden)?
        };
        if *tied && has_table && has_head {
            self.parameters -= head.len();
        }
        let per_layer = config.per_layer_input_size.map(|size| -> Result<_> {
            let width = config.layers.len() * size;
            Ok(PerLayerInputs {
                table: self.matrix(&name(names.per_layer_table), vocab, width)?.for_lookups(),
                projection: Linear {
                    weight: self.matrix(&name(names.per_layer_input_projection), width, hidden)?,
                    bias: None,
                },
                norm: self.norm(&name(names.per_layer_input_norm), size)?,
            })
        });
        let per_layer = per_layer.transpose()?;
        let final_norm = self.norm(&name(names.final_norm), hidden)?;
        let bridge = config.draft_head.map(|kind| self.bridge(kind)).transpose()?;
        let layers =
            config.layers.iter().enumerate().map(|(index, layer)| {
                self.layer(&format!("{prefix}{}.{index}.", names.layers), layer)
            });
        Ok(Weights {
            embedding: embedding.for_lookups(),
            head,
            final_norm,
            per_layer,
            bridge,
            layers: layers.collect::<Result<_>>()?,
        })
    }

    fn layer(&mut self, prefix: &str, layer: &LayerConfig) -> Result<Layer<Tensor>> {
        let Layout { names, features, .. } = self.layout;
        let per_layer_size = self.config.per_layer_input_size;
        let scalar = format!("{prefix}{}", names.scalar);
        Ok(Layer {
            mixer: match layer.mixer {
                MixerKind::Attention => Mixer::Attention(self.attention(prefix, layer)?),
                MixerKind::DeltaNet(sizes) => Mixer::DeltaNet(self.delta_net(prefix, sizes)?),
                MixerKind::Convolution { taps } => {
                    Mixer::Convolution(self.convolution(prefix, taps)?)
                }
            },
            ffn: match layer.experts {
                Some(sizes) => Ffn::Experts(self.experts(prefix, sizes, layer.mlp_size)?),
                None => {
                    let norm =
                        self.norm(&format!("{prefix}{}", names.mlp_norm), self.config.hidden_size)?;
                    let post_norm = features.post_norms.then_some(names.post_mlp_norm);
                    Ffn::Mlp(self.mlp(prefix, names.mlp, layer.mlp_size, norm, post_norm)?)
                }
            },
            per_layer: per_layer_size.map(|size| self.per_layer_gate(prefix, size)).transpose()?,
            scalar: features.layer_scalar.then(|| self.scalar(&scalar)).transpose()?,
        })
    }

    fn attention(&mut self, prefix: &str, layer: &LayerConfig) -> Result<Attention<Tensor>> {
        let Layout { names, features, interleaved, .. } = self.layout;
        let LayerConfig { heads, head_dim, keys_as_values, kv_source, .. } = *layer;
        let (hidden, attended) = (self.config.hidden_size, heads * head_dim);
        let [queries, keys, _] = layer.attention_rows(self.config.attention_gate);
        let name = |name: &str| format!("{prefix}{name}");
        let rotary = interleaved.then_some(head_dim);

        let key_value = if kv_source.is_none() {
            let value = (!keys_as_values)
                .then(|| self.linear(&name(names.value), [keys, hidden], features.qkv_bias, None));
            Some(KeyValue {
                key: self.linear(&name(names.key), [keys, hidden], features.qkv_bias, rotary)?,
                key_norm: self.norm_if(features.head_norms, &name(names.key_norm), head_dim)?,
                value: value.transpose()?,
            })
        } else {
            // Published files keep these although nothing reads them.
            for unused in [names.key, names.value, names.key_norm].map(name) {
                self.entries.retain(|name, _| !is_part_of(&unused, name));
            }
            None
        };
        let head_gates = features
            .head_gates
            .then(|| self.linear(&name(names.head_gates), [heads, hidden], false, None));
        Ok(Attention {
            norm: self.norm(&name(names.attention_norm), hidden)?,
            query: self.linear(&name(names.query), [queries, hidden], features.qkv_bias, rotary)?,
            query_norm: self.norm_if(features.head_norms, &name(names.query_norm), head_dim)?,
            key_value,
            sinks: features.sinks.then(|| self.vector(&name(names.sinks), heads)).transpose()?,
            head_gates: head_gates.transpose()?,
            sub_norm: self.norm_if(
                features.sub_norms,
                &name(names.attention_sub_norm),
                attended,
            )?,
            output: self.linear(
                &name(names.output),
                [hidden, attended],
                features.output_bias,
                None,
            )?,
            post_norm: self.norm_if(
                features.post_norms,
                &name(names.post_attention_norm),
                hidden,
            )?,
        })
    }

    fn mlp(
        &mut self,
        prefix: &str,
        MlpNames { gate, up, down }: MlpNames,
        size: usize,
        norm: Norm,
        post_norm: Option<&str>,
    ) -> Result<Mlp<Tensor>> {
        let (Layout { names, features, .. }, hidden) = (self.layout, self.config.hidden_size);
        let name = |name: &str| format!("{prefix}{name}");
        Ok(Mlp {
            norm,
            gate: self.linear(&name(gate), [size, hidden], features.mlp_bias, None)?,
            up: self.linear(&name(up), [size, hidden], features.mlp_bias, None)?,
            sub_norm: self.norm_if(features.sub_norms, &name(names.mlp_sub_norm), size)?,
            down: self.linear(&name(down), [hidden, size], features.mlp_bias, None)?,
            post_norm: post_norm.map(|stem| self.norm(&name(stem), hidden)).transpose()?,
        })
    }

    fn per_layer_gate(&mut self, prefix: &str, size: usize) -> Result<PerLayerGate<Tensor>> {
        let (names, hidden) = (&self.layout.names, self.config.hidden_size);
        let name = |name: &str| format!("{prefix}{name}");
        Ok(PerLayerGate {
            gate: self.linear(&name(names.per_layer_gate), [size, hidden], false, None)?,
            projection: self.linear(
                &name(names.per_layer_projection),
                [hidden, size],
                false,
                None,
            )?,
            norm: self.norm(&name(names.per_layer_norm), hidden)?,
        })
    }
}

fn is_part_of(stem: &str, name: &str) -> bool {
    name.strip_prefix(stem).is_some_and(|end| end.starts_with('.'))
}
