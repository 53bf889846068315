//! What a [drafter](super::ModelDrafter) asks of the network behind it.

use citric_pool::Team;

use crate::backend::Backend;
use crate::draft::drafter::{Advance, Wanted};
use crate::sampling::Choice;

/// A draft may be wrong, so its head takes this many tokens from the scan and proves nothing.
pub(crate) const DRAFT_SHORTLIST: usize = 128;

pub(crate) trait Runner: Send {
    fn longest_draft(&self) -> usize;

    /// Takes back what the stream rejected, before a new draft. Returns how many of its tokens the
    /// network has yet to read.
    fn align(&mut self, wanted: &Wanted) -> usize;

    /// Reads on in each of the aligned streams, and chooses its next token as the request would.
    /// There is none for a stream that is still behind, or that does not fit.
    fn run(
        &mut self,
        target: &mut dyn Backend,
        team: &Team,
        streams: &[&Wanted],
    ) -> Vec<Option<Choice>>;

    /// See [`Drafter::follow`](crate::draft::Drafter::follow).
    fn follow(&mut self, _target: &mut dyn Backend, _team: &Team, _advances: &[Advance]) {}

    fn forget(&mut self, ticket: u64);
}
