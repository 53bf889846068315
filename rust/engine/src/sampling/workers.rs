//! The threads that one row's work may use.

use citric_pool::Team;

/// A few rows take turns with the whole team; many rows get a worker each. Results are the same.
#[derive(Clone, Copy)]
pub(crate) enum Workers<'a> {
    All(&'a Team<'a>),
    One(usize),
}

impl Workers<'_> {
    /// Collects `job(item)` for each item below `items`, in order.
    pub fn map<T: Send>(self, items: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
        match self {
            Self::All(team) => team.map(items, job),
            Self::One(_) => (0..items).map(job).collect(),
        }
    }

    /// Calls `job(part, worker)` on parts of `values`, none shorter than `least` but the last.
    pub fn share<T: Send>(
        self,
        values: &mut [T],
        least: usize,
        job: impl Fn(&mut [T], usize) + Sync,
    ) {
        match self {
            Self::All(team) => {
                let len = values.len().div_ceil(2 * team.threads()).max(least);
                team.for_each_chunk(values, len, |_, part, worker| job(part, worker));
            }
            Self::One(worker) => job(values, worker),
        }
    }
}
