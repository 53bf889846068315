//! The forward pass, for every family and every kind of batch.

use std::f32::consts::FRAC_1_SQRT_2;

use citric_checkpoint::{Checkpoint, Config, Layer, PerLayerGate, PerLayerInputs, Weights};
use citric_kernels::{Activation, Isa};
use citric_pool::{HugeBuffer, PerWorker, Team};

use crate::Options;
use crate::attention::{Attention, Site};
use crate::batch::{Batch, Span};
use crate::cache::Cache;
use crate::matrix::Matrix;
use crate::ops::{Math, Ops, Workspace, fill_strips};
use crate::profile::Profile;
use crate::rows::{Rounded, Rows};

pub struct Transformer {
    pub config: Config,
    pub cache: Cache,
    isa: Isa,
    weights: Weights<Matrix>,
    arena: HugeBuffer,
    workspaces: PerWorker<Workspace>,
    attention: Attention,
    buffers: Buffers,
}

/// Each has a row for each token of the step.
struct Buffers {
    /// The residual stream, `[hidden]`.
    x: Rows,
    /// What a block adds to it, `[hidden]`.
    delta: Rows,
    /// Queries, keys and values.
    projected: Rows,
    /// The attended heads, or the MLP's gated product.
    inner: Rows,
    /// Each layer's own embedding, `[layers, size]`, in models that have one.
    layer_inputs: Rows,
    /// The input of the next matrix.
    rounded: Rounded,
}

impl Transformer {
    pub fn new(
        checkpoint: &Checkpoint,
        weights: Weights<Matrix>,
        arena: HugeBuffer,
        options: &Options,
        team: &Team,
    ) -> Self {
        let config = checkpoint.config();
        let rounded = Rounded::new(options.isa, options.rounding(config), team.threads());
        let [x, delta, projected, inner, layer_inputs] = Default::default();
        Self {
            config: config.clone(),
            cache: Cache::new(config, options.isa, options.cache_type(checkpoint)),
            isa: options.isa,
            weights,
            arena,
            workspaces: PerWorker::new(team.threads(), Workspace::default),
            attention: Attention::new(config, team.threads()),
            buffers: Buffers { x, delta, projected, inner, layer_inputs, rounded },
        }
    }

    /// The normed hidden states of the last step's outputs.
    pub fn outputs(&self) -> &Rows {
        &self.buffers.x
    }

    pub fn forward(&mut self, team: &Team, spans: &[Span], profile: &mut Profile) {
        let Self { config, cache, weights, attention, buffers: b, .. } = self;
        let activation = match config.activation {
            citric_checkpoint::Activation::Silu => Activation::Silu,
            citric_checkpoint::Activation::GeluTanh => Activation::GeluTanh,
            citric_checkpoint::Activation::ReluSquared => Activation::ReluSquared,
        };
        let math = Math {
            isa: self.isa,
            eps: config.norm_eps,
            activation,
            arena: &self.arena,
            workspaces: &self.workspaces,
        };
        let ops = Ops { team, math };
        let last_to_cache = config.layers.iter().rposition(|layer| layer.kv_source.is_none());
        let mut batch = Batch::new(spans.iter().copied());
        profile.start(team);

        b.x.reshape(batch.rows.len(), config.hidden_size).update(team, |row, x, _| {
            weights.embedding.read_floats(batch.rows[row].0 as usize, x);
            math.isa.scale(x, config.embedding_scale);
        });
        if let Some(per_layer) = &weights.per_layer {
            b.embed_per_layer(ops, per_layer, &batch);
        }
        attention.begin(team, config, &batch);
        profile.lap(team, "embedding");

        for (index, layer) in weights.layers.iter().enumerate() {
            let inputs = ops.round(&b.x, Some(&layer.attention_norm), &mut b.rounded);
            profile.lap(team, "norm before attention");
            if let (Some(key), Some(value)) = (&layer.key, &layer.value) {
                ops.project(inputs, &[&layer.query, key, value], &mut b.projected);
                profile.lap(team, "query, key, value");
                attention.store(
                    ops,
                    Site { config, index, weights: layer, batch: &batch, projected: &b.projected },
                    cache,
                );
                profile.lap(team, "caching");
            } else {
                ops.project(inputs, &[&layer.query], &mut b.projected);
                profile.lap(team, "query, key, value");
            }

            // Once the cache has all that it needs, only the rows that need logits go on.
            if Some(index) == last_to_cache {
                let kept = batch.keep_outputs();
                attention.keep(&kept);
                for rows in [&mut b.x, &mut b.projected, &mut b.layer_inputs] {
                    rows.keep(&kept);
                }
            }

            let site =
                Site { config, index, weights: layer, batch: &batch, projected: &b.projected };
            attention.attend(ops, site, cache, &mut b.inner);
            profile.lap(team, "attention");
            let inputs = ops.round(&b.inner, layer.attention_sub_norm.as_ref(), &mut b.rounded);
            profile.lap(team, "rounding after attention");
            ops.project(inputs, &[&layer.output], &mut b.delta);
            profile.lap(team, "attention output");
            ops.add(&mut b.x, &b.delta, layer.post_attention_norm.as_ref());

            b.feed_forward(ops, layer, profile);
            if let Some(gate) = &layer.per_layer {
                b.mix_in_layer_input(ops, gate, index);
                profile.lap(team, "per-layer inputs");
            }
            if let Some(scalar) = layer.scalar {
                b.x.update(team, |_, x, _| math.isa.scale(x, scalar));
            }
        }

        b.x.update(team, |_, x, _| math.norm(x, Some(&weights.final_norm)));
        profile.lap(team, "final norm");
    }
}

impl Buffers {
    fn feed_forward(&mut self, ops: Ops, layer: &Layer<Matrix>, profile: &mut Profile) {
        let inputs = ops.round(&self.x, Some(&layer.mlp_norm), &mut self.rounded);
        profile.lap(ops.team, "norm before the MLP");
        ops.project_gated(inputs, &layer.gate, &layer.up, &mut self.inner);
        profile.lap(ops.team, "gate and up");
        let inputs = ops.round(&self.inner, layer.mlp_sub_norm.as_ref(), &mut self.rounded);
        profile.lap(ops.team, "rounding in the MLP");
        ops.project(inputs, &[&layer.down], &mut self.delta);
        profile.lap(ops.team, "down");
        ops.add(&mut self.x, &self.delta, layer.post_mlp_norm.as_ref());
    }

    /// Each layer's input is the mean, at unit variance, of a table's row and a projection of `x`.
    fn embed_per_layer(&mut self, ops: Ops, weights: &PerLayerInputs<Matrix>, batch: &Batch) {
        let Ops { team, math } = ops;
        let (projection, size, hidden) = (&weights.projection, weights.norm.len(), self.x.width());
        let inputs = ops.round(&self.x, None, &mut self.rounded);
        self.inner.reshape(batch.rows.len(), projection.layout.rows());
        fill_strips(team, math.workspaces, &mut self.inner, |space, strip, tokens| {
            space.multiply(
                0,
                projection.layout,
                projection.bytes(math.arena),
                strip,
                inputs.slice(tokens),
            )
        });
        self.inner.update(team, |_, projected, _| {
            math.isa.scale(projected, (hidden as f32).sqrt().recip());
            projected.chunks_exact_mut(size).for_each(|part| math.norm(part, Some(&weights.norm)));
        });
        self.layer_inputs.reshape(batch.rows.len(), self.inner.width()).update(
            team,
            |row, inputs, _| {
                weights.table.read_floats(batch.rows[row].0 as usize, inputs);
                math.isa.scale(inputs, (size as f32).sqrt());
                math.isa.add(inputs, &self.inner[row]);
                math.isa.scale(inputs, FRAC_1_SQRT_2);
            },
        );
    }

    fn mix_in_layer_input(&mut self, ops: Ops, weights: &PerLayerGate<Matrix>, layer: usize) {
        let Ops { team, math } = ops;
        ops.project(ops.round(&self.x, None, &mut self.rounded), &[&weights.gate], &mut self.inner);
        self.inner.update(team, |row, gate, _| {
            math.isa.gate(math.activation, gate, &self.layer_inputs[row][layer * gate.len()..]);
        });
        ops.project(
            ops.round(&self.inner, None, &mut self.rounded),
            &[&weights.projection],
            &mut self.delta,
        );
        ops.add(&mut self.x, &self.delta, Some(&weights.norm));
    }
}
