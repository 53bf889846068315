//! The dense phases of a step, each spread over the team.

use std::ops::Range;

use citric_checkpoint::{Config, Norm};
use citric_formats::InputMap;
use citric_kernels::matrix::{self, Layout, STRIP, Strip};
use citric_kernels::{Activation, Floats, Inputs, Isa};
use citric_pool::{PerWorker, Team};

use crate::rows::{Rounded, Rows};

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

#[derive(Clone, Copy)]
pub struct Ops<'a> {
    pub team: &'a Team<'a>,
    pub math: &'a Math,
}

/// The part of [`Ops`] that workers share.
pub struct Math {
    pub isa: Isa,
    pub eps: f32,
    pub activation: Activation,
    pub workspaces: PerWorker<Workspace>,
}

impl Math {
    pub fn new(config: &Config, isa: Isa, threads: usize) -> Self {
        let activation = match config.activation {
            citric_checkpoint::Activation::Silu => Activation::Silu,
            citric_checkpoint::Activation::GeluTanh => Activation::GeluTanh,
            citric_checkpoint::Activation::ReluSquared => Activation::ReluSquared,
        };
        let workspaces = PerWorker::new(threads, Workspace::default);
        Self { isa, eps: config.norm_eps, activation, workspaces }
    }

    pub fn norm(&self, x: &mut [f32], weight: Option<&Norm>) {
        if let Some(weight) = weight {
            self.isa.rms_norm(x, Some(weight), self.eps);
        }
    }
}

impl Ops<'_> {
    /// Rounds `map(norm(x))` for the next matrices.
    pub fn round(
        self,
        x: &Rows,
        norm: Option<&Norm>,
        map: Option<&InputMap>,
        rounded: &mut Rounded,
    ) {
        let math = self.math;
        rounded.fill_through(self.team, map, [x.len(), x.width()], |index, row| {
            row.copy_from_slice(&x[index]);
            math.norm(row, norm);
        });
    }

    /// `x += norm(delta)`
    pub fn add(self, x: &mut Rows, delta: &Rows, norm: Option<&Norm>) {
        let math = self.math;
        x.update(self.team, |index, x, worker| match norm {
            None => math.isa.add(x, &delta[index]),
            Some(_) => {
                let mut workspace = math.workspaces.get(worker);
                let normed = workspace.sums[0].resize(x.len());
                normed.copy_from_slice(&delta[index]);
                math.norm(normed, norm);
                math.isa.add(x, normed);
            }
        });
    }
}
