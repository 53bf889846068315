//! The products of all the experts that a step wakes, together: one phase for their gates and ups,
//! and one for their downs. Each expert's weights are read once.

use std::ops::Range;

use citric_checkpoint::Expert;
use citric_kernels::matrix::{STRIP, Strip};
use citric_kernels::{Floats, Inputs, Isa};
use citric_pool::{PerWorker, Team};

use super::strips::{even_share, write_strip};
use super::{Input, Matrix, Rounded, Routes, Workspace};
use crate::ops::Ops;
use crate::rows::Rows;

/// An item takes as many strips as hold about this many bytes. An expert's strips can be so short
/// that claiming each would cost as much as reading it.
const ITEM_BYTES: usize = 48 << 10;

pub struct ExpertKernels {
    isa: Isa,
    /// The step's rows for the gates, and for the ups if they need another form.
    rounded: [Rounded; 2],
    /// A row for each slot.
    gated: Rows,
    rounded_gated: Rounded,
    workers: PerWorker<Worker>,
    /// Counts the phases that gather.
    phase: u64,
}

#[derive(Default)]
struct Worker {
    workspace: Workspace,
    /// A band's rows of [`ExpertKernels::rounded`]. A worker's items mostly follow one another, so
    /// it seldom gathers a band twice.
    gathered: [Floats; 2],
    /// The phase and the band that they belong to.
    holds: (u64, usize),
}

/// Slots of one expert that meet its weights together.
struct Band<'a> {
    expert: &'a Expert<Matrix>,
    slots: Range<usize>,
}

impl ExpertKernels {
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self {
            isa,
            rounded: [(); 2].map(|()| Rounded::new(isa, threads)),
            gated: Rows::default(),
            rounded_gated: Rounded::new(isa, threads),
            workers: PerWorker::new(threads, Worker::default),
            phase: 0,
        }
    }

    /// See [`Products::run_experts`](super::Products::run_experts).
    pub fn run(
        &mut self,
        ops: Ops,
        input: Input,
        experts: &[Expert<Matrix>],
        routes: &Routes,
        out: &mut Rows,
    ) {
        let mut bands = Vec::new();
        for (expert, slots) in routes.awake() {
            let (expert, share) = (&experts[expert], even_share(slots.len()));
            let band = |start: usize| Band { expert, slots: start..slots.end.min(start + share) };
            bands.extend(slots.clone().step_by(share).map(band));
        }
        self.gated.reshape(routes.rows().len(), experts[0].gate.weight.layout.rows());
        out.reshape(routes.rows().len(), input.rows.width());
        // A layer's experts nearly always round their inputs alike, and then this is one run.
        for bands in bands.chunk_by(|a, b| round_alike(a.expert, b.expert)) {
            self.gate_and_up(ops, input, bands, routes.rows());
            self.down(ops, bands, out);
        }
    }

    fn gate_and_up(
        &mut self,
        ops @ Ops { team, math, .. }: Ops,
        input: Input,
        bands: &[Band],
        rows: &[usize],
    ) {
        let Self { isa, rounded, gated, workers, phase, .. } = self;
        let Expert { gate, up, .. } = bands[0].expert;
        let forms = 2 - usize::from(gate.weight.input_form.is_same(&up.weight.input_form));
        for (linear, rounded) in [gate, up].into_iter().zip(&mut *rounded).take(forms) {
            input.round(ops, &linear.weight.input_form, rounded);
        }
        ops.lap("norm before the experts");

        *phase += 1;
        let strip_bytes = gate.weight.layout.strip_bytes() + up.weight.layout.strip_bytes();
        fill_bands(team, workers, bands, strip_bytes, gated, |worker, band, strip| {
            let (Worker { workspace, gathered, holds }, Band { expert, slots }) =
                (worker, &bands[band]);
            if std::mem::replace(holds, (*phase, band)) != *holds {
                for (rounded, words) in rounded.iter().zip(&mut *gathered).take(forms) {
                    rounded.gather(&rows[slots.clone()], words);
                }
            }
            let inputs = |form: usize| rounded[form].as_inputs(&gathered[form]);
            workspace.project(*isa, 0, &expert.gate, strip, inputs(0));
            workspace.project(*isa, 1, &expert.up, strip, inputs(forms - 1));
            workspace.gate(math)
        });
        ops.lap("experts: gate and up");
    }

    fn down(&mut self, ops: Ops, bands: &[Band], out: &mut Rows) {
        let down = &bands[0].expert.down.weight;
        Input::plain(&self.gated).round(ops, &down.input_form, &mut self.rounded_gated);
        ops.lap("rounding in the experts");

        let inputs: Inputs = self.rounded_gated.inputs();
        fill_bands(
            ops.team,
            &self.workers,
            bands,
            down.layout.strip_bytes(),
            out,
            |worker, band, strip| {
                let Band { expert, slots } = &bands[band];
                worker.workspace.project(
                    self.isa,
                    0,
                    &expert.down,
                    strip,
                    inputs.slice(slots.clone()),
                )
            },
        );
        ops.lap("experts: down");
    }
}

fn round_alike(a: &Expert<Matrix>, b: &Expert<Matrix>) -> bool {
    let pairs = [(&a.gate, &b.gate), (&a.up, &b.up), (&a.down, &b.down)];
    pairs.iter().all(|(a, b)| a.weight.input_form.is_same(&b.weight.input_form))
}

/// Fills each strip of columns of each band of `out` from `compute(worker, band, strip)`.
fn fill_bands(
    team: &Team,
    workers: &PerWorker<Worker>,
    bands: &[Band],
    strip_bytes: usize,
    out: &mut Rows,
    compute: impl Fn(&mut Worker, usize, usize) -> &[Strip] + Sync,
) {
    let (slots, width) = (Vec::from_iter(bands.iter().map(|band| band.slots.clone())), out.width());
    let cols = STRIP * ITEM_BYTES.div_ceil(strip_bytes);
    team.for_each_band_tile(out.values(), width, (&slots, cols), |band, mut tile, worker| {
        let mut worker = workers.get(worker);
        for col in tile.cols().step_by(STRIP) {
            write_strip(&mut tile, col, compute(&mut worker, band, col / STRIP));
        }
    });
}
