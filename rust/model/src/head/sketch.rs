//! A sketch in use: the scan that bounds every logit, and the two stages after it.

use std::ops::Deref;

use citric_formats::{CodedRow, Format};
use citric_kernels::matrix::{Layout, STRIP};
use citric_kernels::signs::{self, BAND, Tables};
use citric_kernels::{Floats, Inputs, Rounding};
use citric_pool::{HugeBuffer, PerWorker, Team};

use super::basis::{Basis, DIRECTIONS};
use super::record::{Header, Query, record_bytes};
use super::stored::Stored;
use super::{Candidate, ExactHead};
use crate::Error;
use crate::linear::Workspace;
use crate::linear::matrix;
use crate::rows::Rows;

/// Rows that a worker scans at a time. They stay in the cache for all queries.
const CHUNK: usize = 8 * BAND;

/// Records lie far apart, where the CPU cannot guess them.
const PREFETCHED_RECORDS: usize = 6;

/// How much longer a byte takes than in the exact head's unbroken stream. Records are read at
/// random, and the rows that are rescored must first be laid out.
const REFINING_SLOWDOWN: f32 = 3.0;
const RESCORING_SLOWDOWN: f32 = 16.0;

/// `B` holds the stored sketch.
pub struct SketchHead<B> {
    stored: B,
    basis: Basis,
    costs: Costs,
    coefficient_layout: Layout,
    coefficients: HugeBuffer,
    variances: HugeBuffer,
    signs: HugeBuffer,
    workspaces: PerWorker<(Workspace, Floats)>,
    queries: Vec<Query>,
    tables: Vec<Tables>,
    /// Each query's amounts, rounded.
    amounts: Rows,
    bounds: Rows,
}

/// What each stage costs, as a share of one pass over the exact head.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    pub scan: f32,
    /// For one row.
    pub refine: f32,
    pub rescore: f32,
}

impl Costs {
    pub fn of(self, refined: usize, rescored: usize) -> f32 {
        refined as f32 * self.refine + rescored as f32 * self.rescore
    }
}

/// A row's two factors of the scan's variance, as the upper halves of their floats, rounded up.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
struct Variances(u32);

impl Variances {
    fn new(header: Header) -> Self {
        let half = |x: f32| x.to_bits().div_ceil(1 << 16);
        Self(half(header.coefficient_variance) << 16 | half(header.sign_variance))
    }

    #[inline(always)]
    fn get(self) -> [f32; 2] {
        [f32::from_bits(self.0 & 0xffff_0000), f32::from_bits(self.0 << 16)]
    }
}

impl SketchHead<()> {
    /// The bytes that a scan reads, and those of one row's record.
    pub fn bytes(vocab: usize, width: usize) -> [usize; 2] {
        let row = DIRECTIONS + size_of::<half::f16>() + size_of::<Variances>();
        [vocab * row + Stored { vocab, width }.sign_bytes(), record_bytes(width)]
    }
}

impl<B: Deref<Target = [u8]> + Sync> SketchHead<B> {
    /// Copies what the scan reads to huge pages. The records are read where they are.
    pub fn new(stored: B, exact: &ExactHead, team: &Team) -> Result<Self, Error> {
        let (vocab, width) = (exact.vocab_size(), exact.width());
        let (parts, padded) = (Stored { vocab, width }, vocab.next_multiple_of(BAND));
        let [scan_bytes, record_bytes] = SketchHead::bytes(vocab, width);
        let header = |token: usize| Header::of(&stored[token.min(vocab - 1) * record_bytes..]);

        let layout = Layout::new(exact.isa, Some(Format::Q8), padded, DIRECTIONS);
        let mut coefficients =
            HugeBuffer::resident(layout.bytes(), team, |at| matrix::reader(layout, at, team))?;
        let rows = PerWorker::new(team.threads(), || CodedRow::new(Format::Q8, DIRECTIONS));
        team.for_each_chunk(&mut coefficients, layout.panel_bytes(), |index, panel, worker| {
            let row = &mut *rows.get(worker);
            for token in layout.panel_rows(index) {
                let Header { coefficients, coefficient_scale, .. } = header(token);
                row.scales[0] = coefficient_scale;
                row.codes.copy_from_slice(&coefficients.map(|x| 128_u8.wrapping_add_signed(x)));
                layout.pack_codes(token, row, panel);
            }
        });
        let mut variances = HugeBuffer::new(padded * size_of::<Variances>())?;
        team.for_each_chunk(bytemuck::cast_slice_mut(&mut variances), CHUNK, |index, part, _| {
            for (token, variances) in (index * CHUNK..).zip(part) {
                *variances = Variances::new(header(token));
            }
        });
        let mut signs = HugeBuffer::resident(parts.sign_bytes(), team, |at| {
            team.owner(at, parts.sign_bytes())
        })?;
        team.for_each_chunk(&mut signs, 1 << 20, |index, part, _| {
            part.copy_from_slice(&parts.signs(&stored)[index << 20..][..part.len()]);
        });

        let costs = Costs {
            scan: scan_bytes as f32 / exact.bytes() as f32,
            refine: REFINING_SLOWDOWN * record_bytes as f32 / exact.bytes() as f32,
            rescore: RESCORING_SLOWDOWN / vocab as f32,
        };
        Ok(Self {
            basis: parts.basis(&stored),
            stored,
            costs,
            coefficient_layout: layout,
            coefficients,
            variances,
            signs,
            workspaces: PerWorker::new(team.threads(), Default::default),
            queries: Vec::new(),
            tables: Vec::new(),
            amounts: Rows::default(),
            bounds: Rows::default(),
        })
    }

    pub fn checked_cost(&self) -> f32 {
        Stored::checked_cost(&self.stored)
    }

    pub fn costs(&self) -> Costs {
        self.costs
    }

    /// A bound on every logit of the `outputs` rows of `hidden`, from one pass over the sketch.
    pub fn scan<'a>(
        &'a mut self,
        team: &Team,
        exact: &'a mut ExactHead,
        hidden: &Rows,
        outputs: &[usize],
    ) -> (Vec<&'a mut [f32]>, Rescorer<'a>) {
        exact.round(team, hidden, outputs);
        self.prepare(team, exact, outputs.len());
        self.bound_all(team, exact, outputs.len());
        let rows = self.bounds.values().chunks_exact_mut(self.coefficient_layout.rows());
        let bounds = rows.map(|row| &mut row[..exact.vocab_size()]).collect();
        (bounds, Rescorer { records: &self.stored, queries: &self.queries, exact })
    }

    /// The queries are the exact head's own rounded inputs, so that their rounding is no error.
    fn prepare(&mut self, team: &Team, exact: &ExactHead, count: usize) {
        self.queries.resize_with(count, Query::default);
        self.tables.resize_with(count, Tables::default);
        let words = Rounding::Blocks.row_words(DIRECTIONS);
        let amounts = self.amounts.reshape(count, words).values().chunks_exact_mut(words);
        let mut rows: Vec<_> = self.queries.iter_mut().zip(&mut self.tables).zip(amounts).collect();
        team.for_each_mut(&mut rows, |row, ((query, tables), amounts), _| {
            query.set(exact.isa, &self.basis, exact.input(row), tables);
            exact.isa.round(Rounding::Blocks, &query.amounts, amounts);
        });
    }

    fn bound_all(&mut self, team: &Team, exact: &ExactHead, count: usize) {
        let (isa, layout) = (exact.isa, self.coefficient_layout);
        let band = signs::band_bytes(exact.width());
        let variances: &[Variances] = bytemuck::cast_slice(&self.variances);
        let amounts = Inputs::new(self.amounts.values(), DIRECTIONS, Rounding::Blocks);
        let bounds = self.bounds.reshape(count, layout.rows()).values();
        team.for_each_tile(bounds, layout.rows(), [count, CHUNK], |mut tile, worker| {
            let (tokens, (workspace, estimates)) = (tile.cols(), &mut *self.workspaces.get(worker));
            let (variances, estimates) =
                (&variances[tokens.clone()], estimates.resize(count * tokens.len()));
            isa.prefetch(bytemuck::cast_slice(variances));
            for first in (0..tokens.len()).step_by(STRIP) {
                let strip = (tokens.start + first) / STRIP;
                let sums = workspace.multiply(0, layout, &self.coefficients, strip, amounts);
                for (estimates, sums) in estimates.chunks_exact_mut(tokens.len()).zip(sums) {
                    estimates[first..first + STRIP].copy_from_slice(sums);
                }
            }
            let bands = &self.signs[tokens.start / BAND * band..tokens.end / BAND * band];
            isa.add_sign_products(bands, &self.tables, estimates);

            for (row, estimates) in estimates.chunks_exact(tokens.len()).enumerate() {
                let (bounds, query) = (tile.row(row), &self.queries[row]);
                isa.vectorized(
                    #[inline(always)]
                    || write_bounds(query, estimates, variances, bounds),
                );
                exact.cap_bounds(bounds);
            }
        });
    }
}

#[inline(always)]
fn write_bounds(query: &Query, estimates: &[f32], variances: &[Variances], bounds: &mut [f32]) {
    for ((bound, &estimate), variances) in bounds.iter_mut().zip(estimates).zip(variances) {
        *bound = query.scanned_bound(estimate, variances.get());
    }
}

/// The stages after a scan. `row` counts that scan's outputs.
pub struct Rescorer<'a> {
    records: &'a [u8],
    queries: &'a [Query],
    exact: &'a ExactHead,
}

impl Rescorer<'_> {
    /// Sets each candidate's logit to a bound about seven times as close as the scan's.
    pub fn refine(&self, row: usize, candidates: &mut [Candidate]) {
        let (isa, len) = (self.exact.isa, record_bytes(self.exact.width()));
        let record = |candidate: &Candidate| &self.records[candidate.token as usize * len..][..len];
        let prefetch = |candidate: &Candidate| isa.prefetch(record(candidate));
        candidates.iter().take(PREFETCHED_RECORDS).for_each(prefetch);
        for index in 0..candidates.len() {
            candidates.get(index + PREFETCHED_RECORDS).inspect(|&candidate| prefetch(candidate));
            let mut bound = [self.queries[row].refined_bound(isa, record(&candidates[index]))];
            self.exact.cap_bounds(&mut bound);
            candidates[index].logit = bound[0];
        }
    }

    /// Sets each candidate's logit to the very bits that the exact head gives.
    pub fn rescore(&self, row: usize, candidates: &mut [Candidate], worker: usize) {
        candidates.chunks_mut(STRIP).for_each(|strip| self.exact.rescore(row, strip, worker));
    }
}
