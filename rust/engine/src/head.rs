//! Runs a step's outputs through a head and their samplers.

use citric_pool::Team;

use crate::Error;
use crate::backend::{Backend, Shape, Sketch};
use crate::sampling::{Choice, Sampler, Scanned, Scores, Work, Workers};

/// Rows of logits that exist at once.
pub(crate) const EXACT_ROWS: usize = 32;

/// Rows that share a scan, unless there are more threads: enough to hide the reading, and few
/// enough for their bounds to stay in the last-level cache.
const SCAN_ROWS: usize = 8;

/// An output of the step, and how to choose its token.
pub(crate) struct Row<'a> {
    pub output: usize,
    pub sampler: Sampler<'a>,
    /// The drafted token that this row follows. The row counts only if the one before chose it.
    pub follows: Option<u32>,
}

/// `None` for a row that needs the exact head before that is ready.
pub(crate) type Outcome = Option<Result<Choice, Error>>;

/// One outcome for each row, in order. A row behind a rejected draft may get only a guess.
pub(crate) fn choose(
    backend: &mut dyn Backend,
    team: &Team,
    shape: &Shape,
    rows: &[Row],
) -> Vec<Outcome> {
    let mut slots: Vec<_> = rows.iter().map(Slot::new).collect();
    if let Some(sketch) = shape.sketch {
        let is_served = |slot: &&mut Slot| !slot.row.sampler.params.needs_all_logits();
        let mut served: Vec<_> = slots.iter_mut().filter(is_served).collect();
        let mut expected = Expected::Any;
        for slots in served.chunks_mut(SCAN_ROWS.max(team.threads())) {
            expected = from_bounds(backend, team, shape, sketch, slots, expected);
        }
    }
    if backend.exact_head_is_ready() {
        let mut open: Vec<_> = slots.iter_mut().filter(|slot| slot.outcome.is_none()).collect();
        open.chunks_mut(EXACT_ROWS).for_each(|slots| from_logits(backend, team, shape, slots));
    }
    slots.into_iter().map(|slot| slot.outcome).collect()
}

/// A row on its way to an outcome.
struct Slot<'a> {
    row: &'a Row<'a>,
    work: Work,
    outcome: Outcome,
}

impl<'a> Slot<'a> {
    fn new(row: &'a Row<'a>) -> Self {
        Self { row, work: Work::default(), outcome: None }
    }
}

/// A slot with its row of a scan.
struct Bounded<'a, 'b> {
    row: usize,
    slot: &'a mut Slot<'b>,
    bounds: &'a mut [f32],
}

/// Which token the next row of a draft must follow, if it is to count.
#[derive(Clone, Copy, PartialEq)]
enum Expected {
    /// The exact head has yet to say.
    Any,
    Token(u32),
    None,
}

/// Scans once for all `slots`, then searches each draft's rows in turn. The first draft may have
/// begun in the pass before, which left `expected`.
fn from_bounds(
    backend: &mut dyn Backend,
    team: &Team,
    shape: &Shape,
    sketch: Sketch,
    slots: &mut [&mut Slot],
    expected: Expected,
) -> Expected {
    let outputs: Vec<usize> = slots.iter().map(|slot| slot.row.output).collect();
    let (bounds, rescorer) = backend.scan(team, &outputs);
    let rows = slots.iter_mut().zip(bounds).enumerate();
    let mut rows: Vec<_> =
        rows.map(|(row, (slot, bounds))| Bounded { row, slot, bounds }).collect();
    let drafts = rows.chunk_by_mut(|_, next| next.slot.row.follows.is_some());
    let mut drafts: Vec<_> = drafts.map(|rows| (rows, expected)).collect();

    let search = |(rows, expected): &mut (&mut [Bounded], Expected), workers: Workers| {
        for Bounded { row, slot, bounds } in rows.iter_mut() {
            let scanned =
                Scanned { isa: shape.isa, sketch, rescorer: &*rescorer, row: *row, workers };
            *expected = slot.search(scanned, bounds, *expected);
        }
    };
    if drafts.len() >= team.threads() {
        team.for_each_mut(&mut drafts, |_, draft, worker| search(draft, Workers::One(worker)));
    } else {
        drafts.iter_mut().for_each(|draft| search(draft, Workers::All(team)));
    }
    drafts.last().map_or(expected, |&(_, expected)| expected)
}

impl Slot<'_> {
    fn search(&mut self, scanned: Scanned, bounds: &mut [f32], expected: Expected) -> Expected {
        let Row { sampler, follows, .. } = self.row;
        if follows.is_some_and(|token| ![Expected::Any, Expected::Token(token)].contains(&expected))
        {
            self.outcome =
                Some(sampler.guess_from_bounds(scanned, bounds).ok_or(Error::NoTokenLeft));
            return Expected::None;
        }
        let choice = sampler.choose_from_bounds(scanned, bounds, &mut self.work);
        self.work.fallback_positions = usize::from(choice.is_none());
        let expected =
            choice.as_ref().map_or(Expected::Any, |choice| Expected::Token(choice.token));
        self.outcome = choice.map(Ok);
        expected
    }
}

fn from_logits(backend: &mut dyn Backend, team: &Team, shape: &Shape, slots: &mut [&mut Slot]) {
    let outputs: Vec<usize> = slots.iter().map(|slot| slot.row.output).collect();
    let choices = match backend.logits(team, &outputs) {
        Ok(logits) => map_rows(team, logits, shape.vocab_size, |index, scores| {
            let Slot { row, work, .. } = *slots[index];
            Ok(Choice { work, ..row.sampler.choose(shape.isa, scores)? })
        }),
        Err(error) => slots.iter().map(|_| Err(error.clone())).collect(),
    };
    slots.iter_mut().zip(choices).for_each(|(slot, choice)| slot.outcome = Some(choice));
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
        *result = Some(job(index, Scores { logits }));
    });
    work.into_iter().filter_map(|(_, result)| result).collect()
}
