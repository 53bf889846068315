//! Prefetching the next segment's pages evenly, while this one is worked on.
//!
//! Half of a segment's time goes to its softmax, which reads no page. Memory must be kept busy then too.

use std::cell::Cell;

use crate::simd::Simd;

const LINE: usize = 64;

pub struct ReadAhead<'a> {
    pages: &'a [&'a [u8]],
    page_bytes: usize,
    /// How much of each page has been asked for, and how much more each turn asks for.
    done: Cell<usize>,
    stride: usize,
}

impl<'a> ReadAhead<'a> {
    /// Spreads `pages` over about so many turns.
    #[inline(always)]
    pub fn new(pages: &'a [&'a [u8]], turns: usize) -> Self {
        let page_bytes = pages.first().map_or(0, |page| page.len());
        let stride = page_bytes.div_ceil(turns).next_multiple_of(LINE / 4);
        Self { pages, page_bytes, done: Cell::new(0), stride }
    }

    /// A turn is about as long as 25 vector instructions.
    #[inline(always)]
    pub fn take_turns<S: Simd>(&self, s: S, turns: usize) {
        let start = self.done.get();
        if start < self.page_bytes {
            self.done.set(self.page_bytes.min(start + turns * self.stride));
            for at in (start.next_multiple_of(LINE)..self.done.get()).step_by(LINE) {
                for page in self.pages {
                    s.prefetch_weights(page.as_ptr().wrapping_add(at));
                }
            }
        }
    }
}
