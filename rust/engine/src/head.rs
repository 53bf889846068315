//! Runs a step's outputs through a head and their samplers, rows in parallel.

use citric_pool::Team;

use crate::backend::{Backend, Query, Shape};
use crate::sampling::{Choice, Sampler, Scores};
use crate::{Error, Params};

/// Rows of logits that exist at once.
pub(crate) const EXACT_ROWS: usize = 32;
const SKETCH_ROWS: usize = 64;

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
            Self::Exact => rows
                .chunks(EXACT_ROWS)
                .flat_map(|rows| from_logits(backend, team, shape, rows))
                .collect(),
        }
    }
}

fn from_shortlists(backend: &mut dyn Backend, team: &Team, shape: &Shape, rows: &[Row]) -> Choices {
    // The sketch knows nothing of penalties and biases, so their tokens are always rescored.
    let adjusted = |row: &Row| row.sampler.adjustments.iter().map(|change| change.token).collect();
    let adjusted: Vec<Vec<u32>> = rows.iter().map(adjusted).collect();
    let queries =
        rows.iter().zip(&adjusted).map(|(row, include)| Query { output: row.output, include });
    let shortlists = &*backend.shortlists(team, &Vec::from_iter(queries));
    team.map(rows.len(), |index| {
        let pairs = shortlists[index].iter().map(|candidate| (candidate.token, candidate.logit));
        let (tokens, mut logits): (Vec<_>, Vec<_>) = pairs.unzip();
        if tokens.is_empty() {
            // No token passes a threshold that is NaN.
            return Err(Error::NotFinite);
        }
        let scores = Scores { logits: &mut logits, tokens: Some(&tokens) };
        rows[index].sampler.choose(shape.isa, scores)
    })
}

fn from_logits(backend: &mut dyn Backend, team: &Team, shape: &Shape, rows: &[Row]) -> Choices {
    let outputs: Vec<usize> = rows.iter().map(|row| row.output).collect();
    let logits = match backend.logits(team, &outputs) {
        Ok(logits) => logits,
        Err(error) => return rows.iter().map(|_| Err(error.clone())).collect(),
    };
    map_rows(team, logits, shape.vocab_size, |index, scores| {
        rows[index].sampler.choose(shape.isa, scores)
    })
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
