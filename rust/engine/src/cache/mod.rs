//! The KV cache's accounts: page ids and byte counts, never keys or values.
//!
//! Each `PAGE_TOKENS` positions of a sequence have a *page* in each cache group, at one index.
//! A page is written only by the sequence that allocated it, and is shared only once it is full
//! of accepted tokens. So a rejected draft needs no undoing: its positions are written again.

mod budget;
mod fork;
mod recurrent;
mod store;
mod table;

pub(crate) use budget::Budget;
use budget::visible_from;
pub(crate) use fork::Fork;
use store::{Store, Worth};
pub(crate) use table::PageTable;
use table::reusable_pages;

use crate::Error;
use crate::backend::{Backend, PAGE_TOKENS};

/// What the cache holds of a sequence that is about to start.
pub(crate) struct Hit {
    /// Leading pages that need no computing.
    ready_pages: usize,
    /// Leading pages that were seen before, whether or not their windows are still whole.
    known_pages: usize,
    /// Bytes of the hit that running sequences already pay for.
    pub shared_bytes: usize,
}

impl Hit {
    pub fn tokens(&self) -> usize {
        self.ready_pages * PAGE_TOKENS
    }
}

pub(crate) struct KvCache {
    store: Store,
}

impl KvCache {
    pub fn new(budget: Budget) -> Self {
        Self { store: Store::new(budget) }
    }

    pub fn budget(&self) -> &Budget {
        &self.store.budget
    }

    pub fn bytes(&self) -> usize {
        self.store.bytes()
    }

    pub fn idle_bytes(&self) -> usize {
        self.store.idle_bytes()
    }

    pub fn peak_bytes(&self) -> usize {
        self.store.peak_bytes()
    }

    pub fn available_bytes(&self) -> usize {
        self.store.available_bytes()
    }

    pub fn held_bytes(&self, table: &PageTable) -> usize {
        let groups = self.budget().groups.iter().zip(&table.pages);
        let held = groups.map(|(group, pages)| {
            (pages.len() - visible_from(group, table.sealed).start) * group.page_bytes
        });
        held.sum::<usize>() + table.states.count() * self.budget().state_bytes
    }

    /// Finds the latest page boundary of a sequence of `len` tokens at which every group still has
    /// all the pages that the next token can see, and a recurrent model has a snapshot.
    pub fn find(&self, table: &PageTable, len: usize) -> Hit {
        let groups = &self.budget().groups;
        let (mut ready_pages, mut known_pages) = (0, 0);
        // For each group, where its unbroken run of cached pages starts.
        let mut run_starts = vec![0; groups.len()];
        for (&key, end) in table.keys.iter().zip(1..=reusable_pages(len)) {
            for (group, start) in run_starts.iter_mut().enumerate() {
                if self.store.contains(group, key) {
                    known_pages = end;
                } else {
                    *start = end;
                }
            }
            let mut runs = groups.iter().zip(&run_starts);
            let has_state = self.budget().state_bytes == 0
                || self.store.contains(self.budget().state_group(), key);
            if has_state && runs.all(|(group, &start)| start <= visible_from(group, end).start) {
                ready_pages = end;
            }
        }
        let shared = groups.iter().enumerate().map(|(index, group)| {
            let keys = table.keys[visible_from(group, ready_pages)].iter();
            keys.filter(|&&key| self.store.is_in_use(index, key)).count() * group.page_bytes
        });
        Hit { ready_pages, known_pages, shared_bytes: shared.sum() }
    }

    /// Gives an empty table the pages of a hit that was just found.
    pub fn attach(&mut self, backend: &mut dyn Backend, table: &mut PageTable, hit: &Hit) {
        for (group, pages) in table.pages.iter_mut().enumerate() {
            let visible = visible_from(&self.budget().groups[group], hit.ready_pages);
            pages.resize(visible.start, None);
            pages.extend(table.keys[visible].iter().map(|&key| self.store.share(group, key)));
        }
        table.sealed = hit.ready_pages;
        table.branches[1] = hit.known_pages;
        table.states.fork_at(hit.known_pages * PAGE_TOKENS);
        if let Some(&key) = table.keys[..hit.ready_pages].last() {
            table.states.restore(&mut self.store, backend, key);
        }
    }

    /// Grows a table towards `positions`, as far as the budget allows. Returns how far it got.
    pub fn reserve(
        &mut self,
        backend: &mut dyn Backend,
        table: &mut PageTable,
        positions: usize,
    ) -> Result<usize, Error> {
        if !table.states.reserve(&mut self.store, backend)? {
            return Ok(0);
        }
        let page_bytes = self.budget().pages_for(PAGE_TOKENS, 0);
        while table.capacity() < positions && self.available_bytes() >= page_bytes {
            for (group, pages) in table.pages.iter_mut().enumerate() {
                pages.push(Some(self.store.allocate(backend, group)?));
            }
        }
        Ok(table.capacity().min(positions))
    }

    /// Records that the pages hold `computed` for good: publishes the pages that are now full,
    /// and lets go of the pages that have slid out of their window.
    pub fn advance(&mut self, backend: &mut dyn Backend, table: &mut PageTable, computed: &[u32]) {
        let (old, new) = (table.sealed, computed.len() / PAGE_TOKENS);
        if new == old {
            return;
        }
        table.sealed = new;
        table.extend_keys(computed);
        for (index, pages) in table.pages.iter_mut().enumerate() {
            for (page, &key) in pages[..new].iter_mut().zip(&table.keys).skip(old) {
                *page = page.map(|id| self.store.publish(backend, index, id, key));
            }
            let group = self.budget().groups[index];
            let passed = visible_from(&group, old).start..visible_from(&group, new).start;
            for (page, at) in pages[passed.clone()].iter_mut().zip(passed) {
                let mut windows = table.branches.iter().map(|&branch| visible_from(&group, branch));
                let near_branch = windows.any(|window| window.contains(&at));
                let worth = if near_branch { Worth::Prefix } else { Worth::Spare };
                if let Some(id) = page.take() {
                    self.store.release(backend, index, id, worth);
                }
            }
        }
        self.store.trim_spare(backend);
    }

    /// Copies a recurrent state if that is due, now that a step has brought it to `position`.
    pub fn keep_state(
        &mut self,
        backend: &mut dyn Backend,
        table: &mut PageTable,
        position: usize,
    ) {
        table.states.after_step(&mut self.store, backend, &table.keys, position);
    }

    /// Empties a table. Its published pages stay cached, even if they alone exceed the share of
    /// idle pages, so that the next turn of a long chat finds them.
    pub fn release(&mut self, backend: &mut dyn Backend, table: &mut PageTable) {
        let snapshots = table.states.leave(&mut self.store, backend);
        let idle_before = self.idle_bytes();
        // Snapshots are of no use without their pages, so they go before those.
        for id in snapshots {
            self.store.release(backend, self.budget().state_group(), id, Worth::Prefix);
        }
        // Last page first, so that eviction shortens a prefix instead of beheading it.
        for index in (0..table.pages.iter().map(Vec::len).max().unwrap_or(0)).rev() {
            for (group, pages) in table.pages.iter_mut().enumerate() {
                if let Some(id) = pages.drain(index.min(pages.len())..).flatten().next() {
                    self.store.release(backend, group, id, Worth::Prefix);
                }
            }
        }
        table.sealed = 0;
        let released = self.idle_bytes() - idle_before;
        if released > 0 {
            self.store.trim(backend, self.budget().idle_bytes.max(released));
        }
    }

    /// Frees the pages that no sequence uses.
    pub fn clear_idle(&mut self, backend: &mut dyn Backend) {
        self.store.trim(backend, 0);
    }

    /// Frees every page. No table may be used afterwards.
    pub fn reset(&mut self, backend: &mut dyn Backend) {
        self.store.reset(backend);
    }
}
