//! Buffers that the parts of a layer use one after the other.

use crate::rows::Rows;

/// Each has a row for each token of the step.
#[derive(Default)]
pub struct Scratch {
    /// The input of a part's last matrix: the attended heads, or a gated product.
    pub inner: Rows,
    /// That matrix's result, on its way to the residual stream.
    pub delta: Rows,
}
