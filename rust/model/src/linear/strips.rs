//! Spreading a matrix product over the team, one strip of the matrix's rows at a time.

use std::ops::Range;

use citric_checkpoint::Linear;
use citric_kernels::matrix::{self, Layout, Piece, STRIP, Strip};
use citric_kernels::{Floats, Inputs, Isa, Rounding};
use citric_pool::{PerWorker, Team, Tile};

use super::Matrix;
use crate::ops::{Math, Ops};
use crate::rows::Rows;

/// Tokens that meet a strip of weights together: enough to pay for unpacking it, and few enough
/// for their inputs to stay in the L2 cache. A multiple of every register tile.
const TILE_TOKENS: usize = 128;

/// What one worker needs to multiply.
#[derive(Default)]
pub struct Workspace {
    scratch: Box<matrix::Scratch>,
    sums: [Floats; 2],
}

impl Workspace {
    /// Multiplies a strip by `inputs`, into one of two buffers.
    pub fn multiply(
        &mut self,
        buffer: usize,
        layout: Layout,
        bytes: &[u8],
        piece: impl Into<Piece>,
        inputs: Inputs,
    ) -> &mut [Strip] {
        let sums = self.sums[buffer].resize(inputs.tokens() * STRIP).as_chunks_mut().0;
        layout.multiply(bytes, piece, inputs, sums, &mut self.scratch);
        sums
    }

    /// One strip of `weight * inputs + bias`, into one of two buffers.
    pub fn project(
        &mut self,
        isa: Isa,
        buffer: usize,
        Linear { weight, bias }: &Linear<Matrix>,
        piece: impl Into<Piece>,
        inputs: Inputs,
    ) -> &mut [Strip] {
        let piece @ Piece { strip, .. } = piece.into();
        let sums = self.multiply(buffer, weight.layout, &weight.storage, piece, inputs);
        if let Some(bias) = bias {
            let bias = &bias[strip * STRIP..bias.len().min((strip + 1) * STRIP)];
            sums.iter_mut().for_each(|sums| isa.add(&mut sums[..bias.len()], bias));
        }
        sums
    }

    /// `activation(first buffer) * second buffer`
    pub fn gate(&mut self, math: &Math) -> &[Strip] {
        let [gates, ups] = &mut self.sums;
        math.isa.gate(math.activation, gates, ups);
        gates.as_chunks().0
    }

    /// The same, with each token's strip rounded as one block.
    pub fn gate_and_round(&mut self, math: &Math) -> &[f32] {
        self.gate(math);
        let [gated, words] = &mut self.sums;
        math.isa.round(
            Rounding::Blocks,
            gated,
            words.resize(Rounding::Blocks.row_words(gated.len())),
        );
        words
    }
}

/// How many of `tokens` meet a strip together.
pub fn even_share(tokens: usize) -> usize {
    tokens.div_ceil(tokens.div_ceil(TILE_TOKENS).max(1)).next_multiple_of(8).max(1)
}

/// Calls `job(row, sums)` with each token's part of a row of `out`, and that part of `linear(inputs)`.
///
/// The matrices that write to the residual stream have few strips. For one token they are cut in
/// halves, if that keeps more of the team busy.
pub fn update_with_product(
    Ops { team, math, .. }: Ops,
    workspaces: &PerWorker<Workspace>,
    linear: &Linear<Matrix>,
    inputs: Inputs,
    out: &mut Rows,
    job: impl Fn(&mut [f32], &[f32]) + Sync,
) {
    let (tokens, width, strips) = (out.len(), out.width(), linear.weight.layout.strips());
    let rounds = |items: usize| items.div_ceil(team.threads());
    let in_halves = tokens == 1 && rounds(strips) <= 4 && rounds(2 * strips) < 2 * rounds(strips);
    let size = [even_share(tokens), if in_halves { STRIP / 2 } else { STRIP }];
    team.for_each_tile(out.values(), width, size, |mut tile, worker| {
        let (mut workspace, cols) = (workspaces.get(worker), tile.cols());
        let (strip, first) = (cols.start / STRIP, cols.start % STRIP);
        let piece = Piece { strip, half: in_halves.then_some(2 * first / STRIP) };
        let sums = workspace.project(math.isa, 0, linear, piece, inputs.slice(tile.rows()));
        for (token, sums) in tile.rows().zip(sums) {
            job(tile.row(token), &sums[first..][..cols.len()]);
        }
    });
}

/// Copies each token's sums into its row of `tile`, from column `col` of the grid on.
pub fn write_strip(tile: &mut Tile<f32>, col: usize, sums: &[Strip]) {
    let skipped = col - tile.cols().start;
    for (token, sums) in tile.rows().zip(sums) {
        match &mut tile.row(token)[skipped..] {
            row if row.len() >= STRIP => row[..STRIP].copy_from_slice(sums),
            row => row.copy_from_slice(&sums[..row.len()]),
        }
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
    team.for_each_tile(out.values(), width, [even_share(tokens), STRIP], |mut tile, worker| {
        let (mut workspace, col) = (workspaces.get(worker), tile.cols().start);
        let sums = compute(&mut workspace, col / STRIP, tile.rows());
        write_strip(&mut tile, col, sums);
    });
}
