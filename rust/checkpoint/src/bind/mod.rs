//! Gives each of a file's tensors its place in the transformer, and checks its shape.

pub mod forms;

use std::sync::Arc;

use citric_formats::InputMap;

use crate::bind::forms::FormReader;
use crate::model::layout::{Layout, Projections};
use crate::read::checks::{checked, finite_values};
use crate::read::source::{Entries, Entry};
use crate::tensor::encoding::Encoding;
use crate::tensor::form::Form;
use crate::tensor::interleave;
use crate::{
    Attention, Config, DeltaNet, DeltaNetConfig, Error, Ffn, KeyValue, Layer, LayerConfig, Linear,
    Mixer, Mlp, Norm, PerLayerGate, PerLayerInputs, Result, Tensor, Weights,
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

/// Takes the tensors out of `entries` one by one, so that any left over are unknown.
struct Binder<'a> {
    entries: Entries,
    config: &'a Config,
    layout: &'a Layout,
    parameters: usize,
    last_map: Option<Arc<InputMap>>,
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
        let layers =
            config.layers.iter().enumerate().map(|(index, layer)| {
                self.layer(&format!("{prefix}{}.{index}.", names.layers), layer)
            });
        Ok(Weights {
            embedding: embedding.for_lookups(),
            head,
            final_norm,
            per_layer,
            layers: layers.collect::<Result<_>>()?,
        })
    }

    fn layer(&mut self, prefix: &str, layer: &LayerConfig) -> Result<Layer<Tensor>> {
        let Layout { names, features, .. } = self.layout;
        let per_layer_size = self.config.per_layer_input_size;
        let scalar = format!("{prefix}{}", names.scalar);
        Ok(Layer {
            mixer: match layer.delta_net {
                Some(sizes) => Mixer::DeltaNet(self.delta_net(prefix, sizes)?),
                None => Mixer::Attention(self.attention(prefix, layer)?),
            },
            ffn: Ffn::Mlp(self.mlp(prefix, layer.mlp_size)?),
            per_layer: per_layer_size.map(|size| self.per_layer_gate(prefix, size)).transpose()?,
            scalar: features.layer_scalar.then(|| self.scalar(&scalar)).transpose()?,
        })
    }

    fn attention(&mut self, prefix: &str, layer: &LayerConfig) -> Result<Attention<Tensor>> {
        let Layout { names, features, interleaved, .. } = self.layout;
        let LayerConfig { heads, head_dim, kv_source, .. } = *layer;
        let (hidden, attended) = (self.config.hidden_size, heads * head_dim);
        let [queries, keys, _] = layer.attention_rows(self.config.attention_gate);
        let name = |name: &str| format!("{prefix}{name}");
        let rotary = interleaved.then_some(head_dim);

        let key_value = if kv_source.is_none() {
            Some(KeyValue {
                key: self.linear(&name(names.key), [keys, hidden], features.qkv_bias, rotary)?,
                key_norm: self.norm_if(features.head_norms, &name(names.key_norm), head_dim)?,
                value: self.linear(&name(names.value), [keys, hidden], features.qkv_bias, None)?,
            })
        } else {
            // Published files keep these although nothing reads them.
            for unused in [names.key, names.value, names.key_norm].map(name) {
                self.entries.retain(|name, _| !is_part_of(&unused, name));
            }
            None
        };
        Ok(Attention {
            norm: self.norm(&name(names.attention_norm), hidden)?,
            query: self.linear(&name(names.query), [queries, hidden], features.qkv_bias, rotary)?,
            query_norm: self.norm_if(features.head_norms, &name(names.query_norm), head_dim)?,
            key_value,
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

    fn delta_net(&mut self, prefix: &str, sizes: DeltaNetConfig) -> Result<DeltaNet<Tensor>> {
        let (names, layout) = (&self.layout.names.delta_net, self.layout.delta_net);
        let (hidden, heads, values) =
            (self.config.hidden_size, sizes.value_heads, sizes.value_width());
        let name = |name: &str| format!("{prefix}{name}");

        let stored_rates = self.vector(&name(names.decay_rate), heads)?.into_iter();
        let rate = |stored: f32| if layout.log_rates { stored.exp() } else { -stored };
        let alpha = self.linear(&name(names.alpha), [heads, hidden], false, None)?;
        let output = self.linear(&name(names.output), [hidden, values], false, None)?;
        let is_rotated = output.weight.input_map().is_some();
        Ok(DeltaNet {
            sizes,
            norm: self.norm(&name(self.layout.names.attention_norm), hidden)?,
            qkv: self.linear(&name(names.qkv), [sizes.channels(), hidden], false, None)?,
            convolution: self.convolution(
                &name(names.convolution),
                sizes.channels(),
                sizes.taps,
            )?,
            beta: self.linear(&name(names.beta), [heads, hidden], false, None)?,
            alpha: Linear { bias: Some(self.vector(&name(names.alpha_bias), heads)?), ..alpha },
            decay_rates: stored_rates.map(rate).collect(),
            // Unlike the family's other norms, this one is stored whole.
            head_norm: self
                .vector(&format!("{}.weight", name(names.head_norm)), sizes.value_dim)?,
            gate: self.linear(&name(names.gate), [values, hidden], false, None)?,
            order: layout.order,
            output,
            output_order: if is_rotated { layout.rotated_order } else { layout.order },
        })
    }

    /// Files have each channel's taps together. The result has each tap's channels together.
    fn convolution(&mut self, stem: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        let (name, len) = (format!("{stem}.weight"), channels * taps);
        if let Some(Entry { shape, .. }) = self.entries.get_mut(&name)
            && (*shape == [channels, 1, taps] || *shape == [channels, taps])
        {
            *shape = vec![len];
        }
        let stored = self.vector(&name, len)?;
        Ok((0..len).map(|index| stored[index % channels * taps + index / channels]).collect())
    }

    fn mlp(&mut self, prefix: &str, size: usize) -> Result<Mlp<Tensor>> {
        let (Layout { names, features, .. }, hidden) = (self.layout, self.config.hidden_size);
        let name = |name: &str| format!("{prefix}{name}");
        Ok(Mlp {
            norm: self.norm(&name(names.mlp_norm), hidden)?,
            gate: self.linear(&name(names.gate), [size, hidden], features.mlp_bias, None)?,
            up: self.linear(&name(names.up), [size, hidden], features.mlp_bias, None)?,
            sub_norm: self.norm_if(features.sub_norms, &name(names.mlp_sub_norm), size)?,
            down: self.linear(&name(names.down), [hidden, size], features.mlp_bias, None)?,
            post_norm: self.norm_if(features.post_norms, &name(names.post_mlp_norm), hidden)?,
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

    fn linear(
        &mut self,
        stem: &str,
        [rows, cols]: [usize; 2],
        has_bias: bool,
        interleaved: Option<usize>,
    ) -> Result<Linear<Tensor>> {
        let weight = match self.layout.projections {
            Projections::Plain => {
                let (matrix, scale) = (self.matrix(stem, rows, cols)?, format!("{stem}.scale"));
                if self.entries.contains_key(&scale) {
                    matrix.scaled(self.scalar(&scale)?)
                } else {
                    matrix
                }
            }
            Projections::Masters => self.matrix(stem, rows, cols)?,
            Projections::Citric => self.citric(stem, rows, cols)?,
            Projections::Packed { divide } => self.packed(stem, rows, cols, divide)?,
        };
        let mut bias = has_bias.then(|| self.vector(&format!("{stem}.bias"), rows)).transpose()?;
        if let (Some(bias), Some(head_dim)) = (&mut bias, interleaved) {
            *bias = (0..rows).map(|row| bias[interleave(row, head_dim)]).collect();
        }
        Ok(Linear { weight: weight.with_interleaving(interleaved), bias })
    }

    fn citric(&mut self, stem: &str, rows: usize, cols: usize) -> Result<Tensor> {
        let name = format!("{stem}.weight");
        let Entry { bytes, shape, .. } = self.take(&name)?;
        let fits = |encoding: &Encoding| rows * encoding.row_bytes(cols) == bytes.len();
        let Some(encoding) = [Encoding::Trit5, Encoding::Trit8].into_iter().find(fits) else {
            return Err(Error::Shape {
                name,
                found: shape,
                expected: vec![rows, cols.div_ceil(5)],
            });
        };
        self.parameters += rows * cols;
        Ok(Tensor::new(&name, bytes, encoding, rows, cols)
            .scaled(self.scalar(&format!("{stem}.scale"))?))
    }

    fn packed(&mut self, stem: &str, rows: usize, cols: usize, divide: bool) -> Result<Tensor> {
        let (name, scale_name) = (format!("{stem}.weight"), format!("{stem}.weight_scale"));
        if self.entries.get(&name).is_some_and(|entry| entry.encoding.is_ok()) {
            let what = format!("a float projection (`{name}`) in a packed BitNet model");
            return Err(Error::unsupported(
                what,
                "for master weights, set `quantization_mode` to \"online\"",
            ));
        }
        let Entry { bytes, shape, .. } = self.take(&name)?;
        let expected = vec![rows.div_ceil(4), cols];
        if shape != expected || bytes.len() * 4 != rows * cols {
            return Err(Error::Shape { name, found: shape, expected });
        }
        let stored = self.scalar(&scale_name)?;
        let scale = if divide { 1.0 / stored } else { stored };
        if !scale.is_finite() {
            return Err(Error::BadValues { name: scale_name, found: "a divisor of zero" });
        }
        self.parameters += rows * cols;
        Ok(Tensor::new(&name, bytes, Encoding::BitNet2, rows, cols).scaled(scale))
    }

    fn matrix(&mut self, stem: &str, rows: usize, cols: usize) -> Result<Tensor> {
        self.parameters += rows * cols;
        let reader = FormReader { entries: &mut self.entries, stem, last_map: &mut self.last_map };
        match reader.read(&Form::CONVERTED, rows, cols)? {
            Some(matrix) => Ok(matrix),
            None => self.tensor(&format!("{stem}.weight"), &[rows, cols]),
        }
    }

    fn norm(&mut self, stem: &str, len: usize) -> Result<Norm> {
        let weights = self.vector(&format!("{stem}.weight"), len)?;
        Ok(weights.into_iter().map(|weight| weight + self.layout.norm_offset).collect())
    }

    fn norm_if(&mut self, present: bool, stem: &str, len: usize) -> Result<Option<Norm>> {
        present.then(|| self.norm(stem, len)).transpose()
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.parameters += len;
        finite_values(&self.tensor(name, &[len])?)
    }

    fn scalar(&mut self, name: &str) -> Result<f32> {
        Ok(finite_values(&self.tensor(name, &[1])?)?[0])
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let mut entry = self.take(name)?;
        if self.layout.projections == Projections::Citric {
            let (len, bytes) = (shape.iter().product::<usize>(), entry.bytes.len());
            let by_length =
                [Encoding::BF16, Encoding::F32].into_iter().find(|e| e.row_bytes(len) == bytes);
            if let Some(encoding) = by_length {
                entry.encoding = entry.encoding.or(Ok(encoding));
                entry.shape = shape.into();
            }
        }
        checked(name, entry, shape)
    }

    fn take(&mut self, name: &str) -> Result<Entry> {
        self.entries.remove(name).ok_or_else(|| Error::MissingTensor(name.into()))
    }
}

fn is_part_of(stem: &str, name: &str) -> bool {
    name.strip_prefix(stem).is_some_and(|end| end.starts_with('.'))
}
