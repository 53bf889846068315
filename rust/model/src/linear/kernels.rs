//! The products of a loaded model, each in two phases: round the input, then multiply.

use std::convert::Infallible;
use std::ops::Range;

use citric_checkpoint::{Linear, Projection, Role};
use citric_kernels::matrix::{STRIP, Strip};
use citric_kernels::{Inputs, Isa};
use citric_pool::PerWorker;

use super::{Input, Matrix, Products, Rounded, Workspace, fill_strips, joint_width};
use crate::ops::Ops;
use crate::rows::Rows;

/// The most matrices in one product: query, key and value.
const MOST_LINEARS: usize = 3;

pub struct Kernels {
    isa: Isa,
    /// One for each matrix of a product, should each have an input form of its own.
    rounded: [Rounded; MOST_LINEARS],
    workspaces: PerWorker<Workspace>,
}

impl Kernels {
    pub fn new(isa: Isa, threads: usize) -> Self {
        let rounded = std::array::from_fn(|_| Rounded::new(isa, threads));
        Self { isa, rounded, workspaces: PerWorker::new(threads, Workspace::default) }
    }

    /// Rounds `input` once for each run of matrices that share an input form. Returns, for each
    /// matrix, which of `self.rounded` it reads.
    fn round(
        &mut self,
        ops: Ops,
        input: Input,
        linears: &[&Linear<Matrix>],
    ) -> [usize; MOST_LINEARS] {
        let mut sources = [0; MOST_LINEARS];
        for (index, Linear { weight, .. }) in linears.iter().enumerate() {
            if index > 0 && weight.input_form.is_same(&linears[index - 1].weight.input_form) {
                sources[index] = sources[index - 1];
            } else {
                sources[index] = index;
                input.round(ops, &weight.input_form, &mut self.rounded[index]);
            }
        }
        ops.lap(Phases::of(linears[0].weight.role).rounding);
        sources
    }

    fn inputs(&self, source: usize, tokens: Range<usize>) -> Inputs<'_> {
        self.rounded[source].inputs().slice(tokens)
    }

    /// One strip of `weight * inputs + bias`, in one of the workspace's two buffers.
    fn strip<'w>(
        &self,
        Linear { weight, bias }: &Linear<Matrix>,
        strip: usize,
        inputs: Inputs,
        workspace: &'w mut Workspace,
        buffer: usize,
    ) -> &'w mut [Strip] {
        let sums = workspace.multiply(buffer, weight.layout, &weight.storage, strip, inputs);
        if let Some(bias) = bias {
            let bias = &bias[strip * STRIP..bias.len().min((strip + 1) * STRIP)];
            sums.iter_mut().for_each(|sums| self.isa.add(&mut sums[..bias.len()], bias));
        }
        sums
    }
}

impl Products<Matrix> for Kernels {
    type Error = Infallible;

    fn project(
        &mut self,
        ops: Ops,
        input: Input,
        linears: &[&Linear<Matrix>],
        out: &mut Rows,
    ) -> Result<(), Infallible> {
        let sources = self.round(ops, input, linears);
        let width = joint_width(linears.iter().map(|linear| linear.weight.layout.rows()));
        out.reshape(input.rows.len(), width);
        fill_strips(ops.team, &self.workspaces, out, |workspace, mut strip, tokens| {
            // The strips are numbered through all the matrices.
            let mut index = 0;
            while let Some(later) = strip.checked_sub(linears[index].weight.layout.strips()) {
                (strip, index) = (later, index + 1);
            }
            self.strip(linears[index], strip, self.inputs(sources[index], tokens), workspace, 0)
        });
        ops.lap(Phases::of(linears[0].weight.role).product);
        Ok(())
    }

    fn project_gated(
        &mut self,
        ops @ Ops { team, math, .. }: Ops,
        input: Input,
        gate: &Linear<Matrix>,
        up: &Linear<Matrix>,
        out: &mut Rows,
    ) -> Result<(), Infallible> {
        let [gate_source, up_source, ..] = self.round(ops, input, &[gate, up]);
        out.reshape(input.rows.len(), gate.weight.layout.rows());
        fill_strips(team, &self.workspaces, out, |workspace, strip, tokens| {
            self.strip(gate, strip, self.inputs(gate_source, tokens.clone()), workspace, 0);
            self.strip(up, strip, self.inputs(up_source, tokens), workspace, 1);
            let [gates, ups] = &mut workspace.sums;
            math.isa.gate(math.activation, gates, ups);
            gates.as_chunks().0
        });
        ops.lap(Phases::of(gate.weight.role).product);
        Ok(())
    }
}

/// What a profile calls the two phases of a product.
struct Phases {
    rounding: &'static str,
    product: &'static str,
}

impl Phases {
    fn of(role: Role) -> Self {
        use Projection::*;
        let (rounding, product) = match role.projection() {
            Some(Query | Key | Value) => ("norm before attention", "query, key, value"),
            Some(Output) => ("rounding after attention", "attention output"),
            Some(DeltaQkv | DeltaGate) => ("norm before the recurrence", "recurrence inputs"),
            Some(DeltaBeta | DeltaAlpha) => ("recurrence gates", "recurrence gates"),
            Some(DeltaOutput) => ("rounding after the recurrence", "recurrence output"),
            Some(Gate | Up) => ("norm before the MLP", "gate and up"),
            Some(Down) => ("rounding in the MLP", "down"),
            Some(PerLayerGate | PerLayerOutput) | None => ("per-layer inputs", "per-layer inputs"),
        };
        Self { rounding, product }
    }
}
