//! How many bytes of KV cache there are, and how many a sequence needs.

use std::ops::Range;

use crate::Error;
use crate::backend::{CacheGroup, PAGE_TOKENS, Shape};

/// The default budget where the system does not say how much memory is free.
const FALLBACK_BYTES: usize = 4 << 30;

/// Under the default budget, idle prefixes keep the larger of these.
const IDLE_BYTES: usize = 256 << 20;
const IDLE_TOKENS: usize = 8192;

/// On top of that come this many snapshots of recurrent states.
const IDLE_STATES: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Budget {
    pub groups: Vec<CacheGroup>,
    pub state_bytes: usize,
    pub bytes: usize,
    /// The part of `bytes` that pages without a user may take.
    pub idle_bytes: usize,
}

impl Budget {
    /// A budget that the user gave is there to be filled. The default one is most of the free
    /// memory, which the prefix cache should not creep into.
    pub fn new(shape: &Shape, given_bytes: Option<usize>) -> Self {
        let bytes = given_bytes.unwrap_or_else(|| {
            citric_pool::available_memory().map_or(FALLBACK_BYTES, |free| (free / 4 * 3) as usize)
        });
        let (groups, state_bytes) = (shape.cache_groups.clone(), shape.state_bytes);
        let mut budget = Self { groups, state_bytes, bytes, idle_bytes: bytes };
        if given_bytes.is_none() {
            let pages = budget.pages_for(IDLE_TOKENS, 0).max(IDLE_BYTES);
            budget.idle_bytes = (pages + IDLE_STATES * state_bytes).min(bytes);
        }
        budget
    }

    /// Gives a draft model its part, so that both have room for about as many tokens.
    pub fn split_off(&mut self, draft: &Shape) -> Self {
        let mut other = Self::new(draft, Some(self.bytes));
        let [own, theirs] = [&*self, &other].map(|budget| budget.needed_for(IDLE_TOKENS) as f64);
        let part = |bytes: usize| (bytes as f64 * theirs / (own + theirs)) as usize;
        (other.bytes, other.idle_bytes) = (part(self.bytes), part(self.idle_bytes));
        self.bytes -= other.bytes;
        self.idle_bytes = self.idle_bytes.min(self.bytes);
        other
    }

    /// The group whose pages are recurrent states.
    pub fn state_group(&self) -> usize {
        self.groups.len()
    }

    pub fn page_bytes(&self, group: usize) -> usize {
        self.groups.get(group).map_or(self.state_bytes, |group| group.page_bytes)
    }

    /// The bytes with which a sequence can run through `positions`, a page at a time.
    pub fn needed_for(&self, positions: usize) -> usize {
        self.needed_with(positions, 0)
    }

    /// The same, if it will go back by up to `unsettled` positions. That takes a second state.
    fn needed_with(&self, positions: usize, unsettled: usize) -> usize {
        self.pages_for(positions, unsettled) + (1 + unsettled.min(1)) * self.state_bytes
    }

    /// The part that keys and values take. Windows lag by `unsettled` positions.
    pub fn pages_for(&self, positions: usize, unsettled: usize) -> usize {
        let (pages, lag) = (positions.div_ceil(PAGE_TOKENS), unsettled.div_ceil(PAGE_TOKENS));
        let held =
            |group: &CacheGroup| reach(group).map_or(pages, |reach| pages.min(reach + 1 + lag));
        self.groups.iter().map(|group| held(group) * group.page_bytes).sum()
    }

    /// Refuses a sequence that would not fit even with the cache to itself.
    pub fn check(&self, tokens: usize, unsettled: usize) -> Result<(), Error> {
        let needed_bytes = self.needed_with(tokens, unsettled);
        if needed_bytes <= self.bytes {
            return Ok(());
        }
        let fitting = (0..tokens)
            .step_by(PAGE_TOKENS)
            .take_while(|&n| self.needed_with(n, unsettled) <= self.bytes);
        Err(Error::OverBudget {
            tokens,
            needed_bytes,
            budget_bytes: self.bytes,
            capacity: fitting.last().unwrap_or(0),
        })
    }
}

/// How many earlier pages the first token of a page can see, if the group has a window.
fn reach(group: &CacheGroup) -> Option<usize> {
    group.window.map(|window| window.saturating_sub(1).div_ceil(PAGE_TOKENS))
}

/// The indices of the earlier pages that a group needs to compute the page at `index`.
pub(super) fn visible_from(group: &CacheGroup, index: usize) -> Range<usize> {
    reach(group).map_or(0, |reach| index.saturating_sub(reach))..index
}
