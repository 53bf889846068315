//! Runs a step's outputs through a head and their samplers, rows in parallel.

use citric_pool::Team;

use crate::backend::{Backend, Query, Shape};
use crate::grammar::Mask;
use crate::sampling::{Choice, Sampler, Scores};
use crate::{Error, Params};

/// Rows of logits that exist at once.
pub(crate) const EXACT_ROWS: usize = 32;
const SKETCH_ROWS: usize = 64;

/// Where a grammar allows no more tokens than this, all of them are scored exactly.
const MOST_RESCORED: usize = 1024;

/// An output of the step, and how to choose its token.
pub(crate) struct Row<'a> {
    pub output: usize,
    pub sampler: Sampler<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Head {
    Sketch,
    Exact,
}

type Choices = Vec<Result<Choice, Error>>;

impl Head {
    pub fn serving(params: &Params, shape: &Shape) -> Self {
        if shape.has_sketch && params.fits_shortlist() { Self::Sketch } else { Self::Exact }
    }

    /// One choice for each row, in order.
    pub fn choose(
        self,
        backend: &mut dyn Backend,
        team: &Team,
        shape: &Shape,
        rows: &[Row],
    ) -> Choices {
        match self {
            Self::Sketch => rows
                .chunks(SKETCH_ROWS)
                .flat_map(|rows| from_shortlists(backend, team, shape, rows))
                .collect(),
            Self::Exact => from_logits(backend, team, shape, &Vec::from_iter(rows)),
        }
    }
}

fn from_shortlists(backend: &mut dyn Backend, team: &Team, shape: &Shape, rows: &[Row]) -> Choices {
    let few_allowed = |row: &Row| {
        row.sampler.mask.filter(|mask| mask.num_set() <= MOST_RESCORED).map(Mask::to_list)
    };
    let allowed: Vec<_> = rows.iter().map(few_allowed).collect();
    // The sketch knows nothing of penalties and biases, so their tokens are always rescored.
    let wanted = |(row, allowed): (&Row, &Option<Vec<u32>>)| {
        let adjusted = row.sampler.adjustments.iter().map(|change| change.token);
        let mut tokens: Vec<_> = adjusted.chain(allowed.iter().flatten().copied()).collect();
        tokens.sort();
        tokens.dedup();
        tokens
    };
    let wanted: Vec<_> = rows.iter().zip(&allowed).map(wanted).collect();
    let queries =
        rows.iter().zip(&wanted).map(|(row, include)| Query { output: row.output, include });
    let shortlists = &*backend.shortlists(team, &Vec::from_iter(queries));
    let choices = team.map(rows.len(), |index| {
        let pairs = shortlists[index].iter().map(|candidate| (candidate.token, candidate.logit));
        let (tokens, mut logits): (Vec<_>, Vec<_>) = pairs.unzip();
        if tokens.is_empty() {
            // No token passes a threshold that is NaN.
            return Some(Err(Error::NotFinite));
        }
        let (sampler, scores) =
            (&rows[index].sampler, Scores { logits: &mut logits, tokens: Some(&tokens) });
        let is_enough = allowed[index].is_some() || sampler.can_draw_from(&scores) != Ok(false);
        is_enough.then(|| sampler.choose(shape.isa, scores))
    });

    let undecided = rows.iter().zip(&choices).filter(|(_, choice)| choice.is_none());
    let undecided: Vec<_> = undecided.map(|(row, _)| row).collect();
    let mut exact = from_logits(backend, team, shape, &undecided).into_iter();
    choices.into_iter().filter_map(|choice| choice.or_else(|| exact.next())).collect()
}

fn from_logits(backend: &mut dyn Backend, team: &Team, shape: &Shape, rows: &[&Row]) -> Choices {
    let choose = |rows: &[&Row]| {
        let outputs: Vec<usize> = rows.iter().map(|row| row.output).collect();
        match backend.logits(team, &outputs) {
            Ok(logits) => map_rows(team, logits, shape.vocab_size, |index, scores| {
                rows[index].sampler.choose(shape.isa, scores)
            }),
            Err(error) => rows.iter().map(|_| Err(error.clone())).collect(),
        }
    };
    rows.chunks(EXACT_ROWS).flat_map(choose).collect()
}

/// Collects `job(index, row)` for each row of the exact head's logits.
pub(crate) fn map_rows<T: Send>(
    team: &Team,
    logits: &mut [f32],
    vocab_size: usize,
    job: impl Fn(usize, Scores) -> T + Sync,
) -> Vec<T> {
    let mut work: Vec<_> = logits.chunks_mut(vocab_size).map(|row| (row, None)).collect();
    team.for_each_mut(&mut work, |index, (logits, result), _| {
        *result = Some(job(index, Scores { logits, tokens: None }));
    });
    work.into_iter().filter_map(|(_, result)| result).collect()
}
