//! What a forward pass asks of whoever multiplies by its matrices.

use citric_checkpoint::{Expert, Linear, Mlp, Norm};
use citric_kernels::matrix::STRIP;

use super::Routes;
use super::rounded::{InputForm, Rounded};
use crate::ops::Ops;
use crate::rows::{Rows, Selection};

/// What a linear layer is applied to: `norm(row)` for each of `rows`, which may be gathered.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub rows: Selection<'a>,
    pub norm: Option<&'a Norm>,
}

impl<'a> Input<'a> {
    pub fn plain(x: &'a Rows) -> Self {
        Self::normed(x, None)
    }

    /// `norm` may be one that only some models have.
    pub fn normed(x: &'a Rows, norm: impl Into<Option<&'a Norm>>) -> Self {
        Self { rows: x.all(), norm: norm.into() }
    }

    /// Norms the rows, and brings them into `form`.
    pub fn round(self, Ops { team, math, .. }: Ops, form: &InputForm, out: &mut Rounded) {
        let norm = |row: &mut [f32]| math.norm(row, self.norm);
        out.fill(team, self.rows, form, self.norm.and(Some(&norm)));
    }
}

/// The residual stream, as the destination of a product.
pub struct Residual<'a> {
    pub x: &'a mut Rows,
    /// On the product.
    pub norm: Option<&'a Norm>,
    /// Holds the product, where that cannot be added piece by piece.
    pub delta: &'a mut Rows,
}

impl Residual<'_> {
    /// Adds the product that `write` leaves in `delta`.
    pub fn add<E>(self, ops: Ops, write: impl FnOnce(&mut Rows) -> Result<(), E>) -> Result<(), E> {
        write(self.delta)?;
        ops.add_residual(self.x, self.delta, self.norm);
        Ok(())
    }
}

/// Multiplies by matrices of type `M`. `out` gets a row for each row of the input, in its order.
pub trait Products<M> {
    type Error;

    /// Writes the results of `linears` side by side, each but the last padded to whole strips.
    fn project(
        &mut self,
        ops: Ops,
        input: Input,
        linears: &[&Linear<M>],
        out: &mut Rows,
    ) -> Result<(), Self::Error>;

    /// `out = activation(gate(input)) * up(input)`
    fn project_gated(
        &mut self,
        ops: Ops,
        input: Input,
        gate: &Linear<M>,
        up: &Linear<M>,
        out: &mut Rows,
    ) -> Result<(), Self::Error>;

    /// `x += norm(linear(input))`, by way of `delta` if need be.
    fn project_add(
        &mut self,
        ops: Ops,
        input: Input,
        linear: &Linear<M>,
        residual: Residual,
    ) -> Result<(), Self::Error> {
        residual.add(ops, |delta| self.project(ops, input, &[linear], delta))
    }

    /// Adds `down(gated)` to the residual stream, with [`Self::project_gated`] giving `gated`.
    fn add_mlp(
        &mut self,
        ops: Ops,
        Mlp { norm, gate, up, sub_norm, down, .. }: &Mlp<M>,
        gated: &mut Rows,
        residual: Residual,
    ) -> Result<(), Self::Error> {
        self.project_gated(ops, Input::normed(residual.x, norm), gate, up, gated)?;
        self.project_add(ops, Input::normed(gated, sub_norm), down, residual)
    }

    /// Takes the rows of `input` through their experts. `out` gets a row for each slot of `routes`.
    fn run_experts(
        &mut self,
        ops: Ops,
        input: Input,
        experts: &[Expert<M>],
        routes: &Routes,
        out: &mut Rows,
    ) -> Result<(), Self::Error>;
}

/// The width of [`Products::project`]'s result, for matrices of these many rows.
pub fn joint_width(rows: impl IntoIterator<Item = usize>) -> usize {
    rows.into_iter().fold(0, |width: usize, rows| width.next_multiple_of(STRIP) + rows)
}
