//! The gated MLP.

use citric_checkpoint::Mlp;

use super::Scratch;
use crate::linear::{Input, Products};
use crate::ops::Ops;
use crate::rows::Rows;

/// `scratch.delta = down(activation(gate(x)) * up(x))`, with all norms but the last.
pub fn run<M, P: Products<M>>(
    ops: Ops,
    products: &mut P,
    Mlp { norm, gate, up, sub_norm, down, .. }: &Mlp<M>,
    x: &Rows,
    Scratch { inner: gated, delta }: &mut Scratch,
) -> Result<(), P::Error> {
    products.project_gated(ops, Input::normed(x, norm), gate, up, gated)?;
    products.project(ops, Input::normed(gated, sub_norm), &[down], delta)
}
