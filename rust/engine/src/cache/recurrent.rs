//! Recurrent states, which cannot be cut back as keys and values can.
//!
//! A sequence writes a state of its own. Others can start only from a *snapshot*: a copy, made at
//! the end of a page and kept under that page's key. So a step ends wherever one is worth making.

use std::collections::BTreeSet;

use super::store::{PageKey, Store, Worth};
use crate::Error;
use crate::backend::{Backend, PAGE_TOKENS, PageId};

/// A chat's next prompt drops the opening of the reply's thinking, which lies within this many
/// tokens of this prompt's end.
const REPLY_OPENING: usize = 16;

/// Besides those at forks, a sequence keeps a snapshot at the latest multiple of this many pages.
/// It serves after a preemption, for another question on the same text, and for a turn that keeps
/// the reply.
const PERIOD: usize = 8;

/// One sequence's states. In a model that has none, nothing here has any effect.
pub(crate) struct States {
    /// The one that steps write, and a copy at `trunk` if there is that.
    held: Vec<PageId>,
    /// The position that the sequence goes back to after each of its branches.
    trunk: Option<usize>,
    has_trunk_copy: bool,
    /// Counts of pages after which a later prompt is likely to go its own way.
    forks: BTreeSet<usize>,
    /// The periodic snapshot that the next one replaces.
    periodic: Option<PageKey>,
    /// The snapshots that it made or started from, which are to outlast it.
    used: Vec<PageKey>,
    shares: bool,
}

impl States {
    pub fn new(prompt_len: usize, shares: bool) -> Self {
        Self {
            held: Vec::new(),
            trunk: None,
            has_trunk_copy: false,
            forks: [prompt_len.saturating_sub(REPLY_OPENING) / PAGE_TOKENS].into(),
            periodic: None,
            used: Vec::new(),
            shares,
        }
    }

    pub fn own(&self) -> Option<PageId> {
        self.held.first().copied()
    }

    pub fn count(&self) -> usize {
        self.held.len()
    }

    /// Asks for a snapshot after `tokens`, which are whole pages.
    pub fn fork_at(&mut self, tokens: usize) {
        self.forks.insert(tokens / PAGE_TOKENS);
    }

    pub fn return_to(&mut self, trunk: usize) {
        self.trunk = Some(trunk);
    }

    /// The furthest that a step from `position` may go.
    pub fn next_stop(&self, position: usize) -> usize {
        if self.held.is_empty() {
            return usize::MAX;
        }
        let trunk = self.trunk.filter(|&trunk| trunk > position);
        self.next_snapshot(position).or(trunk).unwrap_or(usize::MAX)
    }

    /// Where the next snapshot after `position` is due. None is made within a branch.
    fn next_snapshot(&self, position: usize) -> Option<usize> {
        let next = position / PAGE_TOKENS + 1;
        let periodic = next.next_multiple_of(PERIOD);
        let pages = self.forks.range(next..periodic).next().map_or(periodic, |&fork| fork);
        let due = pages * PAGE_TOKENS;
        (self.shares && self.trunk.is_none_or(|trunk| due < trunk)).then_some(due)
    }

    /// Allocates the states that it lacks. Returns whether the budget had room for them.
    pub(super) fn reserve(
        &mut self,
        store: &mut Store,
        backend: &mut dyn Backend,
    ) -> Result<bool, Error> {
        let (group, bytes) = (store.budget.state_group(), store.budget.state_bytes);
        while bytes > 0 && self.held.len() <= usize::from(self.trunk.is_some()) {
            if store.available_bytes() < bytes {
                return Ok(false);
            }
            self.held.push(store.allocate(backend, group)?);
        }
        Ok(true)
    }

    /// Starts from a copy of the snapshot under `key`, or takes that itself if memory is short.
    pub(super) fn restore(&mut self, store: &mut Store, backend: &mut dyn Backend, key: PageKey) {
        let group = store.budget.state_group();
        let Some(snapshot) = store.share(group, key) else { return };
        if let Some(own) = copy(store, backend, snapshot) {
            store.release(backend, group, snapshot, Worth::Prefix);
            self.held.push(own);
            self.used.push(key);
        } else {
            store.withdraw(group, snapshot);
            self.held.push(snapshot);
        }
    }

    /// Makes the copy that is due after a step has brought the sequence to `position`, if any is.
    /// `keys` are those of its full pages.
    pub(super) fn after_step(
        &mut self,
        store: &mut Store,
        backend: &mut dyn Backend,
        keys: &[PageKey],
        position: usize,
    ) {
        match self.held[..] {
            [own, saved] if self.trunk == Some(position) => match self.has_trunk_copy {
                true => backend.copy_state(saved, own),
                false => {
                    backend.copy_state(own, saved);
                    self.has_trunk_copy = true;
                }
            },
            [own, ..] if position > 0 && self.next_snapshot(position - 1) == Some(position) => {
                let pages = position / PAGE_TOKENS;
                self.snapshot(store, backend, own, keys[pages - 1], self.forks.contains(&pages));
            }
            _ => {}
        }
    }

    /// A snapshot only saves time, so none is made where memory is short.
    fn snapshot(
        &mut self,
        store: &mut Store,
        backend: &mut dyn Backend,
        own: PageId,
        key: PageKey,
        is_fork: bool,
    ) {
        let group = store.budget.state_group();
        if store.contains(group, key) {
            return self.used.push(key);
        }
        if let Some(earlier) = self.periodic.take().filter(|_| !is_fork)
            && let Some(id) = store.share(group, earlier)
        {
            store.withdraw(group, id);
            store.release(backend, group, id, Worth::Spare);
        }
        let idle_limit = store.budget.idle_bytes.max(store.idle_bytes());
        if let Some(id) = copy(store, backend, own) {
            store.publish(backend, group, id, key);
            store.release(backend, group, id, Worth::Prefix);
            store.trim(backend, idle_limit);
            self.used.push(key);
            self.periodic = (!is_fork).then_some(key);
        }
    }

    /// Frees its own states, and joins the users of the snapshots that are to outlast it.
    pub(super) fn leave(&mut self, store: &mut Store, backend: &mut dyn Backend) -> Vec<PageId> {
        let group = store.budget.state_group();
        self.has_trunk_copy = false;
        self.held.drain(..).for_each(|id| store.release(backend, group, id, Worth::Spare));
        self.used.drain(..).filter_map(|key| store.share(group, key)).collect()
    }
}

fn copy(store: &mut Store, backend: &mut dyn Backend, state: PageId) -> Option<PageId> {
    let fits = store.available_bytes() >= store.budget.state_bytes;
    let id = fits.then(|| store.allocate(backend, store.budget.state_group()))?.ok()?;
    backend.copy_state(state, id);
    Some(id)
}
