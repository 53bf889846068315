//! One segment of a KV head, as the queries of a tile see it.

use std::ops::Range;

use super::page::{HeadLayout, PAGE_TOKENS};
use crate::Floats;
use crate::elementwise::exp_each;
use crate::simd::{MAX_LANES, Simd};

pub const SEGMENT_TOKENS: usize = 128;
pub const PAGES: usize = SEGMENT_TOKENS / PAGE_TOKENS;

/// About how far ahead the cache is prefetched.
const READ_AHEAD: usize = 6 << 10;

/// The queries of consecutive tokens that share a KV head.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    /// `[token][head][head_dim]`, with the scale of the scores applied.
    pub values: &'a [f32],
    pub heads: usize,
    /// Of the first token.
    pub position: usize,
    pub window: Option<usize>,
}

/// The positions that any of `tokens` can see.
pub fn visible(tokens: Range<usize>, window: Option<usize>) -> Range<usize> {
    window.map_or(0, |window| (tokens.start + 1).saturating_sub(window))..tokens.end
}

#[derive(Default)]
pub struct Work {
    /// `[query][SEGMENT_TOKENS]`
    pub scores: Floats,
    /// For an int8 cache: the rounded queries; each one's factor for rounding its weights of each
    /// page; and the rounded weights, `[page][query]`.
    pub queries: Floats,
    pub factors: Floats,
    pub weights: Floats,
}

pub struct Segment<'a> {
    pub queries: Queries<'a>,
    /// The positions to attend to, counted from the start of the first page.
    pub slots: Range<usize>,
    /// The position at which that page starts.
    origin: usize,
    pages: [&'a [u8]; PAGES],
    count: usize,
    /// What is read in turn: the pages' keys, their values, and the keys of the next segment.
    parts: [*const u8; 3 * PAGES],
    parts_ahead: usize,
}

impl<'a> Segment<'a> {
    /// The part of `positions` that lies in the `index`th segment.
    #[inline(always)]
    pub fn new<'p: 'a>(
        layout: &HeadLayout,
        queries: Queries<'a>,
        index: usize,
        positions: &Range<usize>,
        page: &dyn Fn(usize) -> &'p [u8],
    ) -> Self {
        let start = positions.start.max(index * SEGMENT_TOKENS);
        let end = positions.end.min((index + 1) * SEGMENT_TOKENS);
        let (first, last) = (start / PAGE_TOKENS, (positions.end - 1) / PAGE_TOKENS);
        let (origin, count) = (first * PAGE_TOKENS, end.div_ceil(PAGE_TOKENS) - first);
        let (half, mut pages) = (layout.values_start(), [&[][..]; PAGES]);
        let parts_ahead = (READ_AHEAD / half).clamp(1, PAGES);
        let mut parts = [std::ptr::null(); 3 * PAGES];
        for i in 0..count {
            pages[i] = page(first + i);
            (parts[i], parts[count + i]) = (pages[i].as_ptr(), pages[i][half..].as_ptr());
        }
        for i in 0..parts_ahead {
            let next = first + count + i;
            // At the end, what was just read stands in.
            parts[2 * count + i] =
                if next <= last { page(next).as_ptr() } else { parts[count - 1] };
        }
        if start == positions.start {
            for page in &pages[..parts_ahead.min(count)] {
                layout.isa.prefetch(&page[..half.min(READ_AHEAD)]);
            }
        }
        let slots = start - origin..end - origin;
        Self { queries, slots, origin, pages, count, parts, parts_ahead }
    }

    #[inline(always)]
    pub fn pages(&self) -> &[&'a [u8]] {
        &self.pages[..self.count]
    }

    /// What to prefetch while a page's keys are read.
    #[inline(always)]
    pub fn after_keys(&self, page: usize) -> *const u8 {
        self.parts[page + self.parts_ahead]
    }

    #[inline(always)]
    pub fn after_values(&self, page: usize) -> *const u8 {
        self.after_keys(self.count + page)
    }

    /// Those of [`Self::slots`] that a query can see.
    #[inline(always)]
    pub fn seen_by(&self, query: usize) -> Range<usize> {
        let position = self.queries.position + query / self.queries.heads;
        let seen = visible(position..position + 1, self.queries.window);
        let slot =
            |edge: usize| edge.saturating_sub(self.origin).clamp(self.slots.start, self.slots.end);
        slot(seen.start)..slot(seen.end)
    }

    /// Replaces each query's scores by `exp(score - max)`, or by 0 where it cannot see. Starts its
    /// state with `width` zeros, `max` and their sum.
    ///
    /// Here and in the callers, short passes over all queries let the CPU overlap their long chains.
    #[inline(always)]
    pub fn weigh<S: Simd>(&self, s: S, scores: &mut [f32], states: &mut [f32], width: usize) {
        const SIDE_BY_SIDE: usize = 4;
        let scores = scores.as_chunks_mut::<SEGMENT_TOKENS>().0;
        let (run, state_len) = (SIDE_BY_SIDE * S::LANES, width + MAX_LANES);
        let len = (self.count * PAGE_TOKENS).next_multiple_of(run);
        for (query, state) in states.chunks_exact_mut(state_len).enumerate() {
            let scores = &mut scores[query][..len];
            fill_outside(scores, self.seen_by(query), f32::NEG_INFINITY);
            // Starting from a finite number makes the weights of a fully masked row 0, not NaN.
            let mut max = s.splat(f32::MIN);
            for chunk in scores.chunks_exact(S::LANES) {
                max = s.max(s.read(chunk), max);
            }
            state[..width].fill(0.0);
            state[width] = s.max_lanes(max);
        }
        for (scores, state) in scores.iter_mut().zip(states.chunks_exact_mut(state_len)) {
            let (max, mut sum) = (s.splat(state[width]), s.splat(0.0));
            for run in scores[..len].chunks_exact_mut(run) {
                let mut exponents = [max; SIDE_BY_SIDE];
                for (i, exponent) in exponents.iter_mut().enumerate() {
                    *exponent = s.sub(s.read(&run[i * S::LANES..]), max);
                }
                for (chunk, weights) in run.chunks_exact_mut(S::LANES).zip(exp_each(s, exponents)) {
                    sum = s.add(sum, weights);
                    s.write(chunk, weights);
                }
            }
            state[width + 1] = s.sum_lanes(sum);
        }
    }
}

#[inline(always)]
pub fn fill_outside(values: &mut [f32], kept: Range<usize>, filler: f32) {
    if kept.len() < values.len() {
        values[..kept.start].fill(filler);
        values[kept.end..].fill(filler);
    }
}
