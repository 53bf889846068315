//! The products of a loaded model, each in two phases: round the input, then multiply.

use std::convert::Infallible;
use std::ops::Range;

use citric_checkpoint::{Expert, Linear, Projection, Role};
use citric_kernels::{Inputs, Isa};
use citric_pool::PerWorker;

use super::experts::ExpertKernels;
use super::{Input, Matrix, Products, Rounded, Routes, Workspace, fill_strips, joint_width};
use crate::ops::Ops;
use crate::rows::Rows;

/// The most matrices in one product: query, key, value and the heads' gates.
const MOST_LINEARS: usize = 4;

pub struct Kernels {
    isa: Isa,
    /// One for each matrix of a product, should each have an input form of its own.
    rounded: [Rounded; MOST_LINEARS],
    workspaces: PerWorker<Workspace>,
    experts: ExpertKernels,
}

impl Kernels {
    pub fn new(isa: Isa, threads: usize) -> Self {
        let rounded = std::array::from_fn(|_| Rounded::new(isa, threads));
        Self {
            isa,
            rounded,
            workspaces: PerWorker::new(threads, Workspace::default),
            experts: ExpertKernels::new(isa, threads),
        }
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
            workspace.project(
                self.isa,
                0,
                linears[index],
                strip,
                self.inputs(sources[index], tokens),
            )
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
            workspace.project(self.isa, 0, gate, strip, self.inputs(gate_source, tokens.clone()));
            workspace.project(self.isa, 1, up, strip, self.inputs(up_source, tokens));
            workspace.gate(math)
        });
        ops.lap(Phases::of(gate.weight.role).product);
        Ok(())
    }

    fn run_experts(
        &mut self,
        ops: Ops,
        input: Input,
        experts: &[Expert<Matrix>],
        routes: &Routes,
        out: &mut Rows,
    ) -> Result<(), Infallible> {
        self.experts.run(ops, input, experts, routes, out);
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
            Some(Query | Key | Value | HeadGates) => ("norm before attention", "query, key, value"),
            Some(Output) => ("rounding after attention", "attention output"),
            Some(DeltaQkv | DeltaGate) => ("norm before the recurrence", "recurrence inputs"),
            Some(DeltaBeta | DeltaAlpha) => ("recurrence gates", "recurrence gates"),
            Some(DeltaOutput) => ("rounding after the recurrence", "recurrence output"),
            Some(ConvInput) => ("norm before the convolution", "convolution inputs"),
            Some(ConvOutput) => ("rounding after the convolution", "convolution output"),
            Some(Router) => ("routing", "routing"),
            Some(Gate | Up | ExpertGate(_) | ExpertUp(_)) => ("norm before the MLP", "gate and up"),
            Some(Down | ExpertDown(_)) => ("rounding in the MLP", "down"),
            None if role != Role::PerLayerInputs => ("draft head", "draft head"),
            Some(PerLayerGate | PerLayerOutput) | None => ("per-layer inputs", "per-layer inputs"),
        };
        Self { rounding, product }
    }
}
