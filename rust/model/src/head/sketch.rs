//! The sketch head: estimate every logit from about a bit a weight, then rescore the best.
//!
//! Hidden states have a few huge directions, and so have the rows. Along those, each row of the head is kept at 8 bits;
//! of what remains, only the signs are kept.

use std::ops::Range;

use citric_checkpoint::Config;
use citric_formats::{CodedRow, Format};
use citric_kernels::matrix::{Layout, STRIP};
use citric_kernels::signs::{self, BAND, Tables};
use citric_kernels::{Floats, Inputs, Isa, Rounding};
use citric_pool::{HugeBuffer, PerWorker, Team};

use super::selection::{Selection, first};
use super::stored::{Basis, COEFFICIENT_BYTES, Check, DIRECTIONS, Stored};
use super::{Candidate, ExactHead, Query};
use crate::ops::Workspace;
use crate::profile::Profile;
use crate::rows::Rows;
use crate::{Error, Options};

pub const DEFAULT_CANDIDATES: usize = 1024;

/// An estimate is raised by this many times the length of the state's rest, times the row's scale.
/// That is a multiple of its standard error, so rows that the sketch knows least get their chance.
const OPTIMISM: f32 = 1.0;

/// Rows that a worker scores at a time. They stay in the cache for all queries.
const CHUNK: usize = 8 * BAND;

/// Queries in one pass over the sketch: enough to hide the reading, and few enough for their
/// scores to stay in the last-level cache.
const PASS_QUERIES: usize = 8;

pub struct SketchHead {
    isa: Isa,
    check: Check,
    basis: Basis,
    coefficient_layout: Layout,
    /// The coefficients, laid out, then the signs.
    bytes: HugeBuffer,
    workspaces: PerWorker<(Workspace, Floats)>,
    queries: Vec<Prepared>,
    tables: Vec<Tables>,
    /// Each query's coefficients, rounded.
    amounts: Rows,
    scores: Rows,
    selection: Selection,
    shortlists: Vec<Vec<Candidate>>,
}

/// A hidden state, ready for both stages.
#[derive(Default)]
struct Prepared {
    rounded: Vec<f32>,
    amounts: [f32; DIRECTIONS],
    spare: [Vec<f32>; 2],
}

impl SketchHead {
    pub fn candidates(options: &Options) -> usize {
        options.sketch_candidates.unwrap_or(DEFAULT_CANDIDATES).max(1)
    }

    pub fn bytes(config: &Config) -> usize {
        config.vocab_size * (DIRECTIONS + 2)
            + Stored::sign_bytes(config.vocab_size, config.hidden_size)
    }

    pub fn new(
        stored: &[u8],
        exact: &ExactHead,
        candidates: usize,
        team: &Team,
    ) -> Result<Self, Error> {
        let (isa, vocab) = (exact.isa, exact.tensor.rows());
        let Stored { check, basis, coefficients, signs } =
            Stored::read(stored, vocab, exact.tensor.cols());
        let layout = Layout::new(isa, Some(Format::Q8), vocab.next_multiple_of(BAND), DIRECTIONS);
        let mut bytes = HugeBuffer::resident(layout.bytes() + signs.len(), team)?;
        let (laid_out, rest) = bytes.split_at_mut(layout.bytes());
        team.for_each_chunk(rest, 1 << 20, |index, part, _| {
            part.copy_from_slice(&signs[index << 20..][..part.len()])
        });
        layout.pack_with(laid_out, &mut CodedRow::new(Format::Q8, DIRECTIONS), |token, row| {
            let stored = &coefficients.as_chunks::<COEFFICIENT_BYTES>().0[token.min(vocab - 1)];
            let (&scale, codes) = stored.split_first_chunk().expect("the scale comes first");
            row.scales[0] = f32::from_le_bytes(scale);
            row.codes.copy_from_slice(codes);
        });
        Ok(Self {
            isa,
            check,
            basis,
            coefficient_layout: layout,
            bytes,
            workspaces: PerWorker::new(team.threads(), Default::default),
            queries: Vec::new(),
            tables: Vec::new(),
            amounts: Rows::default(),
            scores: Rows::default(),
            selection: Selection::new(vocab, candidates),
            shortlists: Vec::new(),
        })
    }

    pub fn check(&self) -> Check {
        self.check
    }

    pub fn shortlists(
        &mut self,
        team: &Team,
        exact: &ExactHead,
        hidden: &Rows,
        queries: &[Query],
        profile: &mut Profile,
    ) -> &mut [Vec<Candidate>] {
        profile.start(team);
        self.prepare(team, hidden, queries);
        profile.lap(team, "sketch: query");
        for start in (0..queries.len()).step_by(PASS_QUERIES) {
            let pass = start..queries.len().min(start + PASS_QUERIES);
            self.score(team, pass.clone());
            profile.lap(team, "sketch: scan");
            let shortlists = &mut first(&mut self.shortlists, pass.end)[start..];
            self.selection.select(team, &self.scores, &queries[pass], shortlists);
            profile.lap(team, "sketch: selection");
        }

        let shortlists = &mut self.shortlists[..queries.len()];
        let mut strips = Vec::new();
        for (shortlist, query) in shortlists.iter_mut().zip(&self.queries) {
            let input = Inputs::new(&query.rounded, hidden.width(), Rounding::Blocks);
            strips.extend(shortlist.chunks_mut(STRIP).map(|candidates| (input, candidates)));
        }
        team.for_each_mut(&mut strips, |_, (input, candidates), worker| {
            exact.rescore(*input, candidates, worker)
        });
        profile.lap(team, "sketch: rescoring");
        shortlists
    }

    fn prepare(&mut self, team: &Team, hidden: &Rows, queries: &[Query]) {
        let isa = self.isa;
        let tables = first(&mut self.tables, queries.len());
        let mut prepared: Vec<_> =
            first(&mut self.queries, queries.len()).iter_mut().zip(tables).collect();
        team.for_each_mut(&mut prepared, |index, (query, tables), _| {
            let (state, [rest, spare]) = (&hidden[queries[index].output], &mut query.spare);
            query.rounded.resize(Rounding::Blocks.row_words(state.len()), 0.0);
            isa.round(Rounding::Blocks, state, &mut query.rounded);
            state.clone_into(rest);
            query.amounts = self.basis.split_state(isa, rest, spare);
            tables.set(rest, OPTIMISM * isa.dot(rest, rest).sqrt());
        });
        let width = Rounding::Blocks.row_words(DIRECTIONS);
        let rows = self.amounts.reshape(queries.len(), width).values().chunks_exact_mut(width);
        rows.zip(&self.queries)
            .for_each(|(words, query)| isa.round(Rounding::Blocks, &query.amounts, words));
    }

    fn score(&mut self, team: &Team, queries: Range<usize>) {
        let (layout, count) = (self.coefficient_layout, queries.len());
        let (tables, band) =
            (&self.tables[queries.clone()], signs::band_bytes(self.basis.balance.len()));
        let (coefficients, signs) = self.bytes.split_at(layout.bytes());
        let amounts =
            Inputs::new(self.amounts.values(), DIRECTIONS, Rounding::Blocks).slice(queries);
        let scores = self.scores.reshape(count, layout.rows()).values();
        team.for_each_tile(scores, layout.rows(), [count, CHUNK], |mut tile, worker| {
            let (tokens, (workspace, scores)) = (tile.cols(), &mut *self.workspaces.get(worker));
            let scores = scores.resize(count * tokens.len());
            for first in (0..tokens.len()).step_by(STRIP) {
                let strip = (tokens.start + first) / STRIP;
                let sums = workspace.multiply(0, layout, coefficients, strip, amounts);
                for (scores, sums) in scores.chunks_exact_mut(tokens.len()).zip(sums) {
                    scores[first..first + STRIP].copy_from_slice(sums);
                }
            }
            let bands = &signs[tokens.start / BAND * band..tokens.end / BAND * band];
            self.isa.add_sign_products(bands, tables, scores);
            for (query, scores) in scores.chunks_exact(tokens.len()).enumerate() {
                tile.row(query).copy_from_slice(scores);
            }
        });
    }
}
