//! The forward pass, for every family and every kind of batch.

use std::f32::consts::FRAC_1_SQRT_2;

use citric_checkpoint::{
    Config, Ffn, KeyValue, Linear, Mixer, Mlp, Norm, PerLayerGate, PerLayerInputs, Weights,
};
use citric_kernels::Isa;
use citric_pool::Team;

use crate::batch::{Batch, Span};
use crate::cache::Cache;
use crate::layers::attention::{Attention, Site};
use crate::linear::Products;
use crate::ops::{Math, Ops};
use crate::profile::Profile;
use crate::rows::Rows;

/// `M` is the type of a matrix, which only the [`Products`] look into.
pub struct Transformer<M> {
    pub config: Config,
    pub weights: Weights<M>,
    math: Math,
    attention: Attention,
    scratch: Scratch,
}

/// What passes from one layer to the next.
pub struct State {
    pub cache: Cache,
    /// The residual stream, `[tokens, hidden]`. After a step, the normed states of its outputs.
    pub x: Rows,
    /// Each layer's own embedding, `[tokens, layers * size]`, in models that have one.
    layer_inputs: Rows,
}

impl State {
    pub fn new(cache: Cache) -> Self {
        Self { cache, x: Rows::default(), layer_inputs: Rows::default() }
    }
}

/// Each has a row for each token of the step.
#[derive(Default)]
struct Scratch {
    /// What a block adds to the residual stream.
    delta: Rows,
    /// Queries, keys and values.
    projected: Rows,
    /// The attended heads, or the MLP's gated product.
    inner: Rows,
}

/// What a pass runs on.
pub struct Pass<'a, P> {
    pub team: &'a Team<'a>,
    pub products: &'a mut P,
    pub profile: &'a mut Profile,
}

impl<P> Pass<'_, P> {
    fn lap(&mut self, phase: &'static str) {
        self.profile.lap(self.team, phase);
    }

    /// `out = linears(norm(x))`, in two phases.
    fn project<M>(
        &mut self,
        ops: Ops,
        (x, norm): (&Rows, Option<&Norm>),
        linears: &[&Linear<M>],
        out: &mut Rows,
        [rounding, product]: [&'static str; 2],
    ) where
        P: Products<M>,
    {
        self.products.take(ops, x, norm, linears);
        self.lap(rounding);
        self.products.project(ops, linears, out);
        self.lap(product);
    }
}

const PER_LAYER: &str = "per-layer inputs";

impl<M: Sync> Transformer<M> {
    pub fn new(config: &Config, weights: Weights<M>, isa: Isa, threads: usize) -> Self {
        Self {
            config: config.clone(),
            weights,
            math: Math::new(config, isa, threads),
            attention: Attention::new(config, threads),
            scratch: Scratch::default(),
        }
    }

    pub fn forward(
        &mut self,
        pass: &mut Pass<impl Products<M>>,
        state: &mut State,
        spans: &[Span],
    ) {
        let mut batch = Batch::new(spans.iter().copied());
        pass.profile.start(pass.team);
        self.begin(pass.team, &batch);
        self.embed(pass, state, &batch);
        for index in 0..self.config.layers.len() {
            self.layer(pass, state, &mut batch, index);
        }
        self.finish(pass.team, state);
        pass.lap("final norm");
    }

    /// Readies the layers for a batch's positions.
    pub fn begin(&mut self, team: &Team, batch: &Batch) {
        self.attention.begin(team, &self.config, batch);
    }

    pub fn embed(&mut self, pass: &mut Pass<impl Products<M>>, state: &mut State, batch: &Batch) {
        let Self { config, weights, math, scratch, .. } = self;
        state.x.reshape(batch.rows.len(), config.hidden_size).update(pass.team, |row, x, _| {
            weights.embedding.read_floats(batch.rows[row].0 as usize, x);
            math.isa.scale(x, config.embedding_scale);
        });
        pass.lap("embedding");
        if let Some(per_layer) = &weights.per_layer {
            scratch.embed_per_layer(pass, math, state, per_layer, batch);
        }
    }

    pub fn layer(
        &mut self,
        pass: &mut Pass<impl Products<M>>,
        state: &mut State,
        batch: &mut Batch,
        index: usize,
    ) {
        let Self { config, weights, math, attention, scratch: s } = self;
        let (layer, ops) = (&weights.layers[index], Ops { team: pass.team, math });

        let (Mixer::Attention(mixer), Ffn::Mlp(mlp)) = (&layer.mixer, &layer.ffn);

        let input = (&state.x, Some(&mixer.norm));
        let phases = ["norm before attention", "query, key, value"];
        if let Some(KeyValue { key, key_norm, value }) = &mixer.key_value {
            pass.project(ops, input, &[&mixer.query, key, value], &mut s.projected, phases);
            let site =
                Site { config, index, norm: key_norm.as_ref(), batch, projected: &s.projected };
            attention.store(ops, site, &mut state.cache);
            pass.lap("caching");
        } else {
            pass.project(ops, input, &[&mixer.query], &mut s.projected, phases);
        }

        // Once the cache has all that it needs, only the rows that need logits go on.
        if Some(index) == config.layers.iter().rposition(|layer| layer.kv_source.is_none()) {
            let kept = batch.keep_outputs();
            attention.keep(&kept);
            for rows in [&mut state.x, &mut s.projected, &mut state.layer_inputs] {
                rows.keep(&kept);
            }
        }

        let site =
            Site { config, index, norm: mixer.query_norm.as_ref(), batch, projected: &s.projected };
        attention.attend(ops, site, &state.cache, &mut s.inner);
        pass.lap("attention");
        let input = (&s.inner, mixer.sub_norm.as_ref());
        let phases = ["rounding after attention", "attention output"];
        pass.project(ops, input, &[&mixer.output], &mut s.delta, phases);
        ops.add(&mut state.x, &s.delta, mixer.post_norm.as_ref());

        s.feed_forward(pass, math, &mut state.x, mlp);
        if let Some(gate) = &layer.per_layer {
            s.mix_in_layer_input(pass, math, state, gate, index);
        }
        if let Some(scalar) = layer.scalar {
            state.x.update(pass.team, |_, x, _| math.isa.scale(x, scalar));
        }
    }

    pub fn finish(&self, team: &Team, state: &mut State) {
        state.x.update(team, |_, x, _| self.math.norm(x, Some(&self.weights.final_norm)));
    }
}

impl Scratch {
    fn feed_forward<M>(
        &mut self,
        pass: &mut Pass<impl Products<M>>,
        math: &Math,
        x: &mut Rows,
        mlp: &Mlp<M>,
    ) {
        let (ops, gate_and_up) = (Ops { team: pass.team, math }, [&mlp.gate, &mlp.up]);
        pass.products.take(ops, x, Some(&mlp.norm), &gate_and_up);
        pass.lap("norm before the MLP");
        pass.products.project_gated(ops, &gate_and_up, &mut self.inner);
        pass.lap("gate and up");
        let input = (&self.inner, mlp.sub_norm.as_ref());
        pass.project(ops, input, &[&mlp.down], &mut self.delta, ["rounding in the MLP", "down"]);
        ops.add(x, &self.delta, mlp.post_norm.as_ref());
    }

    /// Each layer's input is the mean, at unit variance, of a table's row and a projection of `x`.
    fn embed_per_layer<M>(
        &mut self,
        pass: &mut Pass<impl Products<M>>,
        math: &Math,
        State { x, layer_inputs, .. }: &mut State,
        PerLayerInputs { table, projection, norm }: &PerLayerInputs<M>,
        batch: &Batch,
    ) {
        let (ops, size, hidden) = (Ops { team: pass.team, math }, norm.len(), x.width());
        pass.project(ops, (x, None), &[projection], &mut self.inner, [PER_LAYER; 2]);
        self.inner.update(ops.team, |_, projected, _| {
            math.isa.scale(projected, (hidden as f32).sqrt().recip());
            projected.chunks_exact_mut(size).for_each(|part| math.norm(part, Some(norm)));
        });
        layer_inputs.reshape(x.len(), self.inner.width()).update(ops.team, |row, inputs, _| {
            table.read_floats(batch.rows[row].0 as usize, inputs);
            math.isa.scale(inputs, (size as f32).sqrt());
            math.isa.add(inputs, &self.inner[row]);
            math.isa.scale(inputs, FRAC_1_SQRT_2);
        });
    }

    fn mix_in_layer_input<M>(
        &mut self,
        pass: &mut Pass<impl Products<M>>,
        math: &Math,
        State { x, layer_inputs, .. }: &mut State,
        PerLayerGate { gate, projection, norm }: &PerLayerGate<M>,
        layer: usize,
    ) {
        let ops = Ops { team: pass.team, math };
        pass.project(ops, (x, None), &[gate], &mut self.inner, [PER_LAYER; 2]);
        self.inner.update(ops.team, |row, gate, _| {
            math.isa.gate(math.activation, gate, &layer_inputs[row][layer * gate.len()..]);
        });
        pass.project(ops, (&self.inner, None), &[projection], &mut self.delta, [PER_LAYER; 2]);
        ops.add(x, &self.delta, Some(norm));
    }
}
