//! How a forward pass multiplies by its matrices.

use citric_checkpoint::{Linear, Norm};
use citric_kernels::matrix::{STRIP, Strip};
use citric_kernels::{Isa, Rounding};
use citric_pool::HugeBuffer;

use crate::linear::{Matrix, Rounded, Workspace, fill_strips};
use crate::ops::Ops;
use crate::rows::Rows;

/// Each call of [`Self::take`] is followed by one of the others, with the same matrices.
pub trait Products<M> {
    /// Takes `norm(x)` as the input of `linears`.
    fn take(&mut self, ops: Ops, x: &Rows, norm: Option<&Norm>, linears: &[&Linear<M>]);

    /// Writes the results side by side, each but the last padded to whole strips.
    fn project(&mut self, ops: Ops, linears: &[&Linear<M>], out: &mut Rows);

    /// `out = activation(gate(x)) * up(x)`
    fn project_gated(&mut self, ops: Ops, gate_and_up: &[&Linear<M>; 2], out: &mut Rows);
}

/// The width of [`Products::project`]'s result, for matrices of these many rows.
pub fn joint_width(rows: impl IntoIterator<Item = usize>) -> usize {
    rows.into_iter().fold(0, |width: usize, rows| width.next_multiple_of(STRIP) + rows)
}

/// The products of a loaded model.
pub struct Kernels {
    isa: Isa,
    arena: HugeBuffer,
    /// Room for the inputs of query, key and value, should each have a map of its own.
    rounded: [Rounded; 3],
    /// Which of them each of the current matrices reads.
    sources: [usize; 3],
}

impl Kernels {
    pub fn new(arena: HugeBuffer, isa: Isa, rounding: Rounding, threads: usize) -> Self {
        let rounded = std::array::from_fn(|_| Rounded::new(isa, rounding, threads));
        Self { isa, arena, rounded, sources: [0; 3] }
    }

    pub fn bytes(&self) -> usize {
        self.arena.len()
    }

    /// A strip of the `index`th current matrix, into one of the workspace's buffers.
    fn linear<'w>(
        &self,
        (space, buffer): (&'w mut Workspace, usize),
        (linears, index): (&[&Linear<Matrix>], usize),
        strip: usize,
        tokens: std::ops::Range<usize>,
    ) -> &'w mut [Strip] {
        let Linear { weight, bias } = linears[index];
        let inputs = self.rounded[self.sources[index]].inputs().slice(tokens);
        let sums = space.multiply(buffer, weight.layout, weight.bytes(&self.arena), strip, inputs);
        if let Some(bias) = bias {
            let bias = &bias[strip * STRIP..bias.len().min((strip + 1) * STRIP)];
            sums.iter_mut().for_each(|sums| self.isa.add(&mut sums[..bias.len()], bias));
        }
        sums
    }
}

impl Products<Matrix> for Kernels {
    fn take(&mut self, ops: Ops, x: &Rows, norm: Option<&Norm>, linears: &[&Linear<Matrix>]) {
        for (index, Linear { weight, .. }) in linears.iter().enumerate() {
            if index > 0 && weight.shares_inputs_with(&linears[index - 1].weight) {
                self.sources[index] = self.sources[index - 1];
            } else {
                self.sources[index] = index;
                ops.round(x, norm, weight.input_map.as_deref(), &mut self.rounded[index]);
            }
        }
    }

    fn project(&mut self, Ops { team, math }: Ops, linears: &[&Linear<Matrix>], out: &mut Rows) {
        let width = joint_width(linears.iter().map(|linear| linear.weight.layout.rows()));
        out.reshape(self.rounded[0].inputs().tokens(), width);
        fill_strips(team, &math.workspaces, out, |space, mut strip, tokens| {
            let mut index = 0;
            while let Some(later) = strip.checked_sub(linears[index].weight.layout.strips()) {
                (strip, index) = (later, index + 1);
            }
            self.linear((space, 0), (linears, index), strip, tokens)
        });
    }

    fn project_gated(
        &mut self,
        Ops { team, math }: Ops,
        pair: &[&Linear<Matrix>; 2],
        out: &mut Rows,
    ) {
        out.reshape(self.rounded[0].inputs().tokens(), pair[0].weight.layout.rows());
        fill_strips(team, &math.workspaces, out, |space, strip, tokens| {
            self.linear((space, 0), (pair, 0), strip, tokens.clone());
            self.linear((space, 1), (pair, 1), strip, tokens);
            let [gates, ups] = &mut space.sums;
            math.isa.gate(math.activation, gates, ups);
            gates.as_chunks().0
        });
    }
}
