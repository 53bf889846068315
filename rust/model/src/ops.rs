//! The dense phases of a step, each spread over the team.

use std::ops::Range;

use citric_checkpoint::{Linear, Norm};
use citric_kernels::matrix::{self, Layout, STRIP, Strip};
use citric_kernels::{Activation, Floats, Inputs, Isa};
use citric_pool::{PerWorker, Team};

use crate::matrix::Matrix;
use crate::rows::{Rounded, Rows};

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
    pub math: Math<'a>,
}

/// The part of [`Ops`] that workers share.
#[derive(Clone, Copy)]
pub struct Math<'a> {
    pub isa: Isa,
    pub eps: f32,
    pub activation: Activation,
    pub arena: &'a [u8],
    pub workspaces: &'a PerWorker<Workspace>,
}

impl Math<'_> {
    pub fn norm(self, x: &mut [f32], weight: Option<&Norm>) {
        if let Some(weight) = weight {
            self.isa.rms_norm(x, Some(weight), self.eps);
        }
    }

    fn linear<'w>(
        self,
        space: &'w mut Workspace,
        buffer: usize,
        linear: &Linear<Matrix>,
        strip: usize,
        inputs: Inputs,
    ) -> &'w mut [Strip] {
        let sums = space.multiply(
            buffer,
            linear.weight.layout,
            linear.weight.bytes(self.arena),
            strip,
            inputs,
        );
        if let Some(bias) = &linear.bias {
            let bias = &bias[strip * STRIP..bias.len().min((strip + 1) * STRIP)];
            sums.iter_mut().for_each(|sums| self.isa.add(&mut sums[..bias.len()], bias));
        }
        sums
    }
}

impl Ops<'_> {
    /// Rounds `norm(x)` for the next matrices.
    pub fn round<'r>(self, x: &Rows, norm: Option<&Norm>, rounded: &'r mut Rounded) -> Inputs<'r> {
        let math = self.math;
        rounded.fill(self.team, [x.len(), x.width()], |index, row| {
            row.copy_from_slice(&x[index]);
            math.norm(row, norm);
        })
    }

    /// Writes the results of `linears` side by side, each but the last padded to whole strips.
    pub fn project(self, inputs: Inputs, linears: &[&Linear<Matrix>], out: &mut Rows) {
        let math = self.math;
        let rows = linears.iter().map(|linear| linear.weight.layout.rows());
        let width = rows.fold(0_usize, |width, rows| width.next_multiple_of(STRIP) + rows);
        fill_strips(
            self.team,
            math.workspaces,
            out.reshape(inputs.tokens(), width),
            |space, mut strip, tokens| {
                let mut linears = linears;
                while strip >= linears[0].weight.layout.strips() {
                    strip -= linears[0].weight.layout.strips();
                    linears = &linears[1..];
                }
                math.linear(space, 0, linears[0], strip, inputs.slice(tokens))
            },
        );
    }

    /// `out = activation(gate(x)) * up(x)`
    pub fn project_gated(
        self,
        inputs: Inputs,
        gate: &Linear<Matrix>,
        up: &Linear<Matrix>,
        out: &mut Rows,
    ) {
        let math = self.math;
        out.reshape(inputs.tokens(), gate.weight.layout.rows());
        fill_strips(self.team, math.workspaces, out, |space, strip, tokens| {
            math.linear(space, 0, gate, strip, inputs.slice(tokens.clone()));
            math.linear(space, 1, up, strip, inputs.slice(tokens));
            let [gates, ups] = &mut space.sums;
            math.isa.gate(math.activation, gates, ups);
            gates.as_chunks().0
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
