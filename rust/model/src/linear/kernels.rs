//! The products of a loaded model, each in two phases: round the input, then multiply.
//!
//! Where a strip's results need no others, its item also adds them to the residual stream or rounds
//! them for the next product. That saves a phase, which for one row would be serial.

use std::convert::Infallible;
use std::ops::Range;

use citric_checkpoint::{Expert, Linear, Mlp, Projection, Role};
use citric_kernels::matrix::STRIP;
use citric_kernels::{Inputs, Isa, Rounding};
use citric_pool::PerWorker;

use super::experts::ExpertKernels;
use super::strips::{even_share, update_with_product};
use super::{
    Input, Matrix, Products, Residual, Rounded, Routes, Workspace, fill_strips, joint_width,
};
use crate::ops::Ops;
use crate::rows::Rows;

/// The most matrices in one product: query, key, value and the heads' gates.
const MOST_LINEARS: usize = 4;

pub struct Kernels {
    isa: Isa,
    /// One for each matrix of a product, should each have an input form of its own.
    rounded: [Rounded; MOST_LINEARS],
    /// An MLP's gated product.
    gated: Rounded,
    workspaces: PerWorker<Workspace>,
    experts: ExpertKernels,
}

impl Kernels {
    pub fn new(isa: Isa, threads: usize) -> Self {
        let rounded = std::array::from_fn(|_| Rounded::new(isa, threads));
        Self {
            isa,
            rounded,
            gated: Rounded::new(isa, threads),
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

    /// Leaves `activation(gate(x)) * up(x)` in `self.gated`.
    fn gate_and_round(&mut self, ops @ Ops { team, math, .. }: Ops, mlp: &Mlp<Matrix>, x: &Rows) {
        let Mlp { norm, gate, up, .. } = mlp;
        let [gate_source, up_source, ..] = self.round(ops, Input::normed(x, norm), &[gate, up]);
        let Self { isa, rounded, gated, workspaces, .. } = self;
        let out = gated.blocks_mut(x.len(), gate.weight.layout.rows());
        let (width, words) = (out.width(), Rounding::Blocks.row_words(STRIP));
        team.for_each_tile(
            out.values(),
            width,
            [even_share(x.len()), words],
            |mut tile, worker| {
                let (mut workspace, strip) = (workspaces.get(worker), tile.cols().start / words);
                let inputs = |source: usize| rounded[source].inputs().slice(tile.rows());
                workspace.project(*isa, 0, gate, strip, inputs(gate_source));
                workspace.project(*isa, 1, up, strip, inputs(up_source));
                for (token, block) in tile.rows().zip(workspace.gate_and_round(math).chunks(words))
                {
                    tile.row(token).copy_from_slice(block);
                }
            },
        );
        ops.lap(Phases::of(gate.weight.role).product);
    }

    fn add_product(&self, ops: Ops, inputs: Inputs, linear: &Linear<Matrix>, residual: Residual) {
        let (math, workspaces, Residual { x, norm, delta }) =
            (ops.math, &self.workspaces, residual);
        if norm.is_some() {
            delta.reshape(x.len(), x.width());
            update_with_product(ops, workspaces, linear, inputs, delta, <[f32]>::copy_from_slice);
            ops.add_residual(x, delta, norm);
        } else {
            update_with_product(ops, workspaces, linear, inputs, x, |x, sums| {
                math.isa.add_scaled(x, math.residual_scale, sums);
            });
        }
        ops.lap(Phases::of(linear.weight.role).product);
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

    fn project_add(
        &mut self,
        ops: Ops,
        input: Input,
        linear: &Linear<Matrix>,
        residual: Residual,
    ) -> Result<(), Infallible> {
        self.round(ops, input, &[linear]);
        self.add_product(ops, self.rounded[0].inputs(), linear, residual);
        Ok(())
    }

    fn add_mlp(
        &mut self,
        ops: Ops,
        mlp @ Mlp { norm, gate, up, sub_norm, down, .. }: &Mlp<Matrix>,
        gated: &mut Rows,
        residual: Residual,
    ) -> Result<(), Infallible> {
        let has_whole_strips = gate.weight.layout.rows().is_multiple_of(STRIP);
        if sub_norm.is_none() && down.weight.input_form.is_blockwise() && has_whole_strips {
            self.gate_and_round(ops, mlp, residual.x);
            self.add_product(ops, self.gated.inputs(), down, residual);
            return Ok(());
        }
        self.project_gated(ops, Input::normed(residual.x, norm), gate, up, gated)?;
        self.project_add(ops, Input::normed(gated, sub_norm), down, residual)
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
