//! Spreading a matrix product over the team, one strip of the matrix's rows at a time.

use std::ops::Range;

use citric_kernels::matrix::{self, Layout, STRIP, Strip};
use citric_kernels::{Floats, Inputs};
use citric_pool::{PerWorker, Team};

use crate::rows::Rows;

/// Tokens that meet a strip of weights together: enough to pay for unpacking it, and few enough
/// for their inputs to stay in the L2 cache. A multiple of every register tile.
const TILE_TOKENS: usize = 128;

/// What one worker needs to multiply.
#[derive(Default)]
pub struct Workspace {
    scratch: Box<matrix::Scratch>,
    pub sums: [Floats; 2],
}

impl Workspace {
    /// Multiplies a strip by `inputs`, into one of two buffers.
    pub fn multiply(
        &mut self,
        buffer: usize,
        layout: Layout,
        bytes: &[u8],
        strip: usize,
        inputs: Inputs,
    ) -> &mut [Strip] {
        let sums = self.sums[buffer].resize(inputs.tokens() * STRIP).as_chunks_mut().0;
        layout.multiply(bytes, strip, inputs, sums, &mut self.scratch);
        sums
    }
}

/// Cuts `out` into strips of columns for some tokens each, and fills each from what `compute`
/// gives for `(workspace, strip, tokens)`.
pub fn fill_strips(
    team: &Team,
    workspaces: &PerWorker<Workspace>,
    out: &mut Rows,
    compute: impl for<'w> Fn(&'w mut Workspace, usize, Range<usize>) -> &'w [Strip] + Sync,
) {
    let (tokens, width) = (out.len(), out.width());
    let even_share =
        tokens.div_ceil(tokens.div_ceil(TILE_TOKENS).max(1)).next_multiple_of(8).max(1);
    team.for_each_tile(out.values(), width, [even_share, STRIP], |mut tile, worker| {
        let mut workspace = workspaces.get(worker);
        let sums = compute(&mut workspace, tile.cols().start / STRIP, tile.rows());
        for (token, sums) in tile.rows().zip(sums) {
            match tile.row(token) {
                row if row.len() == STRIP => row.copy_from_slice(sums),
                row => row.copy_from_slice(&sums[..row.len()]),
            }
        }
    });
}
