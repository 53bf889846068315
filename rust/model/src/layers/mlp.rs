//! The gated MLP.

use citric_checkpoint::Mlp;

use super::Scratch;
use crate::linear::{Input, Products};
use crate::ops::Ops;
use crate::rows::Rows;

/// `x += down(activation(gate(x)) * up(x))`, with the norms that the model has.
pub fn add<M, P: Products<M>>(
    ops: Ops,
    products: &mut P,
    Mlp { norm, gate, up, sub_norm, down, post_norm }: &Mlp<M>,
    x: &mut Rows,
    Scratch { inner: gated, delta }: &mut Scratch,
) -> Result<(), P::Error> {
    products.project_gated(ops, Input::normed(x, norm), gate, up, gated)?;
    products.project(ops, Input::normed(gated, sub_norm), &[down], delta)?;
    ops.add_residual(x, delta, post_norm.as_ref());
    Ok(())
}
