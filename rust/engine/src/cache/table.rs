//! One sequence's view of the cache.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use super::recurrent::States;
use super::store::PageKey;
use crate::backend::{PAGE_TOKENS, PageId};

/// Two SipHashes with secret keys make 128 bits, which neither chance nor a prompt can collide.
static HASHERS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);

pub(crate) struct PageTable {
    /// `[group][index]`; `None` where a page has slid out of its group's window.
    pub(super) pages: Vec<Vec<Option<PageId>>>,
    /// One for each full page of tokens, or none if the sequence shares nothing.
    pub(super) keys: Vec<PageKey>,
    /// Pages that are computed to their end, and published if they have a key.
    pub(super) sealed: usize,
    /// Pages from which a later prompt is likely to go its own way.
    pub(super) branches: [usize; 2],
    pub states: States,
    shares: bool,
}

impl PageTable {
    pub fn new(groups: usize, prompt: &[u32], shares: bool) -> Self {
        let mut table = Self {
            pages: vec![Vec::new(); groups],
            keys: Vec::new(),
            sealed: 0,
            branches: [reusable_pages(prompt.len()), 0],
            states: States::new(prompt.len(), shares),
            shares,
        };
        table.extend_keys(prompt);
        table
    }

    pub fn pages(&self) -> &[Vec<Option<PageId>>] {
        &self.pages
    }

    /// The positions that have been given pages.
    pub fn capacity(&self) -> usize {
        self.page_count() * PAGE_TOKENS
    }

    /// How many of this sequence's `len` tokens it could take from `other`, once that has
    /// computed them.
    pub fn overlap(&self, len: usize, other: &Self) -> usize {
        let pairs = self.keys.iter().zip(&other.keys).take(reusable_pages(len));
        pairs.take_while(|(ours, theirs)| ours == theirs).count() * PAGE_TOKENS
    }

    pub(super) fn page_count(&self) -> usize {
        self.pages.iter().map(Vec::len).min().unwrap_or(0)
    }

    pub(super) fn extend_keys(&mut self, tokens: &[u32]) {
        if !self.shares {
            return;
        }
        for page in tokens.chunks_exact(PAGE_TOKENS).skip(self.keys.len()) {
            let [high, low] =
                HASHERS.each_ref().map(|hasher| hasher.hash_one((self.keys.last(), page)));
            self.keys.push(u128::from(high) << 64 | u128::from(low));
        }
    }
}

/// The last token is always computed, since its hidden state is not cached.
pub(super) fn reusable_pages(len: usize) -> usize {
    len.saturating_sub(1) / PAGE_TOKENS
}
