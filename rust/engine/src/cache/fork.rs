//! Branches that run beside their sequence, in pages that last for one step.

use super::{KvCache, PageTable, Worth};
use crate::backend::{Backend, PAGE_TOKENS, PageId, Span};

/// Other tokens than its sequence has from `position` on.
pub(crate) struct Fork {
    pub tokens: Vec<u32>,
    position: usize,
    /// The sequence's pages before the one that `position` is in, and then the fork's own.
    pages: Vec<Vec<Option<PageId>>>,
}

impl Fork {
    pub fn span(&self) -> Span<'_> {
        Span {
            tokens: &self.tokens,
            position: self.position,
            pages: &self.pages,
            state: None,
            outputs: self.tokens.len(),
            drafted: 0,
            is_fork: true,
        }
    }
}

impl KvCache {
    /// `None` if memory is short, or if the model is recurrent: a state cannot part within a step.
    pub fn fork(
        &mut self,
        backend: &mut dyn Backend,
        table: &PageTable,
        position: usize,
        tokens: &[u32],
    ) -> Option<Fork> {
        let own = position / PAGE_TOKENS..(position + tokens.len()).div_ceil(PAGE_TOKENS);
        let bytes = own.len() * self.budget().pages_for(PAGE_TOKENS, 0);
        if self.budget().state_bytes > 0 || bytes > self.available_bytes() {
            return None;
        }
        let pages = table.pages.iter().map(|pages| pages[..own.start].to_vec()).collect();
        let mut fork = Fork { tokens: tokens.to_vec(), position, pages };
        for group in 0..fork.pages.len() {
            for _ in own.clone() {
                let Ok(id) = self.store.allocate(backend, group) else {
                    self.release_fork(backend, fork);
                    return None;
                };
                fork.pages[group].push(Some(id));
            }
        }
        Some(fork)
    }

    pub fn release_fork(&mut self, backend: &mut dyn Backend, fork: Fork) {
        for (group, pages) in fork.pages.iter().enumerate() {
            for &id in pages[fork.position / PAGE_TOKENS..].iter().flatten() {
                self.store.release(backend, group, id, Worth::Spare);
            }
        }
    }
}
