//! Per-layer embeddings, as in Gemma 4: each layer gets a small embedding of the token for itself.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use citric_checkpoint::{PerLayerGate, PerLayerInputs};

use super::Scratch;
use crate::batch::Batch;
use crate::linear::{Input, Products};
use crate::ops::Ops;
use crate::rows::Rows;

/// `[tokens, layers * size]`. It stays empty in a model that has no such embeddings.
#[derive(Default)]
pub struct LayerInputs(Rows);

impl LayerInputs {
    /// Each layer's input is the mean, at unit variance, of a table's row and a projection of `x`.
    pub fn embed<M, P: Products<M>>(
        &mut self,
        ops @ Ops { team, math, .. }: Ops,
        products: &mut P,
        PerLayerInputs { table, projection, norm }: &PerLayerInputs<M>,
        batch: &Batch,
        x: &Rows,
        Scratch { inner: projected, .. }: &mut Scratch,
    ) -> Result<(), P::Error> {
        let (size, hidden) = (norm.len(), x.width());
        products.project(ops, Input::plain(x), &[projection], projected)?;
        projected.update(team, |_, projected, _| {
            math.isa.scale(projected, (hidden as f32).sqrt().recip());
            projected.chunks_exact_mut(size).for_each(|layer| math.norm(layer, Some(norm)));
        });
        self.0.reshape(x.len(), projected.width()).update(team, |row, inputs, _| {
            table.read_floats(batch.tokens[row].id as usize, inputs);
            math.isa.scale(inputs, (size as f32).sqrt());
            math.isa.add(inputs, &projected[row]);
            math.isa.scale(inputs, FRAC_1_SQRT_2);
        });
        Ok(())
    }

    /// `x += norm(projection(activation(gate(x)) * input))`, with the input of `layer`.
    pub fn add<M, P: Products<M>>(
        &self,
        ops @ Ops { team, math, .. }: Ops,
        products: &mut P,
        PerLayerGate { gate, projection, norm }: &PerLayerGate<M>,
        layer: usize,
        x: &mut Rows,
        Scratch { inner: gated, delta }: &mut Scratch,
    ) -> Result<(), P::Error> {
        products.project(ops, Input::plain(x), &[gate], gated)?;
        gated.update(team, |row, gate, _| {
            math.isa.gate(math.activation, gate, &self.0[row][layer * gate.len()..]);
        });
        products.project(ops, Input::plain(gated), &[projection], delta)?;
        ops.add_residual(x, delta, Some(norm));
        Ok(())
    }

    pub fn keep(&mut self, rows: &[Range<usize>]) {
        self.0.keep(rows);
    }
}
