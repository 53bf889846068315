//! The forward pass, for every family and every kind of batch.

use citric_checkpoint::{Config, Ffn, Mixer, Weights};
use citric_kernels::Isa;
use citric_pool::Team;

use crate::batch::{Batch, Span};
use crate::cache::Cache;
use crate::layers::Scratch;
use crate::layers::attention::{Attention, AttentionLayer};
use crate::layers::convolution::Convolution;
use crate::layers::delta_net::DeltaNet;
use crate::layers::experts::Experts;
use crate::layers::per_layer::LayerInputs;
use crate::linear::{Input, Products, Residual};
use crate::ops::{Math, Ops};
use crate::profile::Profile;
use crate::rows::Rows;

/// `M` is the type of a matrix, which only the [`Products`] look into.
pub struct Transformer<M> {
    pub config: Config,
    pub weights: Weights<M>,
    pub math: Math,
    /// The cache's number for the first layer. A draft head's layers follow its target's.
    pub first_cached_layer: usize,
    attention: Attention,
    delta_net: DeltaNet,
    convolution: Convolution,
    experts: Experts,
    scratch: Scratch,
}

/// What passes from one layer to the next.
pub struct State {
    pub cache: Cache,
    /// The residual stream, `[tokens, hidden]`. After a step, the normed states of its outputs.
    pub x: Rows,
    layer_inputs: LayerInputs,
}

impl State {
    pub fn new(cache: Cache) -> Self {
        Self { cache, x: Rows::default(), layer_inputs: LayerInputs::default() }
    }
}

/// What the caller lends to a forward pass.
pub struct Pass<'a, P> {
    pub team: &'a Team<'a>,
    pub products: &'a mut P,
    pub profile: &'a Profile,
}

impl<M: Sync> Transformer<M> {
    pub fn new(config: &Config, weights: Weights<M>, isa: Isa, threads: usize) -> Self {
        Self {
            config: config.clone(),
            weights,
            math: Math::new(config, isa, threads),
            first_cached_layer: 0,
            attention: Attention::new(config, threads),
            delta_net: DeltaNet::new(threads),
            convolution: Convolution::default(),
            experts: Experts::new(threads),
            scratch: Scratch::default(),
        }
    }

    /// Takes the spans from their tokens to the final norm. After an error, `state.x` and the pages
    /// that the spans write hold arbitrary values.
    pub fn forward<P: Products<M>>(
        &mut self,
        pass: &mut Pass<P>,
        state: &mut State,
        spans: &[Span],
    ) -> Result<(), P::Error> {
        let mut batch = Batch::new(spans.iter().copied());
        pass.profile.start(pass.team);
        self.embed(pass, state, &batch)?;
        self.run_layers(pass, state, &mut batch)
    }

    /// Takes `state.x` through the layers and the final norm.
    pub fn run_layers<P: Products<M>>(
        &mut self,
        pass: &mut Pass<P>,
        state: &mut State,
        batch: &mut Batch,
    ) -> Result<(), P::Error> {
        self.set_positions(pass.team, batch);
        for index in 0..self.config.layers.len() {
            self.mixer(pass, state, batch, index)?;
            self.feed_forward(pass, state, index)?;
        }
        self.final_norm(pass, state);
        Ok(())
    }

    /// Works out what all layers need to know of a batch's positions.
    pub fn set_positions(&mut self, team: &Team, batch: &Batch) {
        self.attention.set_positions(team, &self.config, batch);
    }

    pub fn embed<P: Products<M>>(
        &mut self,
        Pass { team, products, profile }: &mut Pass<P>,
        State { x, layer_inputs, .. }: &mut State,
        batch: &Batch,
    ) -> Result<(), P::Error> {
        let Self { config, weights, math, scratch, .. } = self;
        let ops = Ops { team, math, profile };

        x.reshape(batch.len(), config.hidden_size).update(team, |row, x, _| {
            weights.embedding.read_floats(batch.tokens[row].id as usize, x);
            math.isa.scale(x, config.embedding_scale);
        });
        ops.lap("embedding");
        match &weights.per_layer {
            Some(weights) => layer_inputs.embed(ops, *products, weights, batch, x, scratch),
            None => Ok(()),
        }
    }

    /// The first half of a layer.
    pub fn mixer<P: Products<M>>(
        &mut self,
        Pass { team, products, profile }: &mut Pass<P>,
        State { cache, x, layer_inputs }: &mut State,
        batch: &mut Batch,
        index: usize,
    ) -> Result<(), P::Error> {
        let place = cache.layer(self.first_cached_layer + index);
        let Self { config, weights, math, attention, delta_net, convolution, scratch, .. } = self;
        let (layer, ops) = (&weights.layers[index], Ops { team, math, profile });
        // Once the last cache is written, a row that needs no logits affects nothing.
        let is_last = is_last_to_cache(config, index);
        let mut outputs = None;

        let (output, sub_norm, post_norm) = match &layer.mixer {
            Mixer::Attention(weights) => {
                let layer = &AttentionLayer { config, index, weights, place };
                attention.project(ops, *products, weights, x)?;
                attention.store(ops, layer, batch, cache);
                if is_last {
                    let rows = outputs.insert(batch.keep_outputs());
                    attention.keep_positions(rows);
                    attention.keep_queries(rows);
                }
                attention.attend(ops, layer, batch, cache, &mut scratch.inner);
                (&weights.output, &weights.sub_norm, &weights.post_norm)
            }
            Mixer::DeltaNet(weights) => {
                delta_net.project(ops, *products, weights, x)?;
                delta_net.recur(ops, (index, weights), batch, cache, &mut scratch.inner);
                (&weights.output, &None, &None)
            }
            Mixer::Convolution(weights) => {
                convolution.project(ops, *products, weights, x)?;
                convolution.convolve(ops, (index, weights), batch, cache, &mut scratch.inner);
                (&weights.output, &None, &weights.post_norm)
            }
        };
        if is_last {
            let rows = outputs.unwrap_or_else(|| {
                let rows = batch.keep_outputs();
                attention.keep_positions(&rows);
                scratch.inner.keep(&rows);
                rows
            });
            layer_inputs.keep(&rows);
            x.keep(&rows);
        }
        let residual = Residual { x, norm: post_norm.as_ref(), delta: &mut scratch.delta };
        products.project_add(ops, Input::normed(&scratch.inner, sub_norm), output, residual)
    }

    /// The second half.
    pub fn feed_forward<P: Products<M>>(
        &mut self,
        Pass { team, products, profile }: &mut Pass<P>,
        State { x, layer_inputs, .. }: &mut State,
        index: usize,
    ) -> Result<(), P::Error> {
        let Self { weights, math, experts, scratch, .. } = self;
        let (layer, ops) = (&weights.layers[index], Ops { team, math, profile });
        match &layer.ffn {
            Ffn::Mlp(weights) => {
                let norm = weights.post_norm.as_ref();
                let residual = Residual { x, norm, delta: &mut scratch.delta };
                products.add_mlp(ops, weights, &mut scratch.inner, residual)?;
            }
            Ffn::Experts(weights) => {
                experts.run(ops, *products, weights, x, scratch)?;
                ops.add_residual(x, &scratch.delta, weights.post_norm.as_ref());
            }
        }

        if let Some(weights) = &layer.per_layer {
            layer_inputs.add(ops, *products, weights, index, x, scratch)?;
        }
        if let Some(scalar) = layer.scalar {
            x.update(team, |_, x, _| math.isa.scale(x, scalar));
        }
        Ok(())
    }

    pub fn final_norm<P>(&self, pass: &Pass<P>, state: &mut State) {
        state.x.update(pass.team, |_, x, _| self.math.norm(x, Some(&self.weights.final_norm)));
        pass.profile.lap(pass.team, "final norm");
    }
}

/// Whether no later layer has keys and values of its own, or a state.
fn is_last_to_cache(config: &Config, layer: usize) -> bool {
    config.layers.iter().rposition(|layer| layer.kv_source.is_none()) == Some(layer)
}
