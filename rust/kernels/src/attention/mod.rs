//! Attention over a paged cache.
//!
//! Positions are cut into *segments* at fixed multiples of 128. A query's softmax is taken within
//! each segment, and the segments are folded together in order. The bits of the result are thus
//! the same whether one worker does all segments for many queries, or many workers do one each.

mod page;
mod product;

use std::ops::Range;

pub use page::{CacheType, HeadLayout, PAGE_TOKENS};

use crate::Floats;
use crate::elementwise::{exp, update};
use crate::simd::{MAX_LANES, Simd};
use page::{Element, with_element};
use product::Product;

pub const SEGMENT_TOKENS: usize = 128;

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
pub struct Scratch {
    scores: Floats,
    segment: Floats,
}

impl HeadLayout {
    /// Floats in one query's *state*: its weighted sum of values so far, then the largest score,
    /// then the sum of the weights, which are relative to that score.
    pub fn state_len(&self) -> usize {
        self.width() + MAX_LANES
    }

    /// Writes each query's state over `positions`, which must not cut a segment short of what the
    /// queries can see. `page(n)` gives this head's bytes for positions from `n * PAGE_TOKENS` on.
    pub fn attend<'a>(
        &self,
        queries: Queries,
        positions: Range<usize>,
        page: &dyn Fn(usize) -> &'a [u8],
        states: &mut [f32],
        scratch: &mut Scratch,
    ) {
        let rows = queries.values.len() / self.head_dim;
        assert_eq!(states.len(), rows * self.state_len());
        scratch.scores.resize(rows * SEGMENT_TOKENS);
        scratch.segment.resize(states.len());
        for state in states.chunks_exact_mut(self.state_len()) {
            state.fill(0.0);
            state[self.width()] = f32::NEG_INFINITY;
        }
        with_element!(self.cache_type, E => dispatch!(self.isa, |s| {
            let mut start = positions.start;
            while start < positions.end {
                let end = positions.end.min((start + 1).next_multiple_of(SEGMENT_TOKENS));
                let after = if end < positions.end { page(end / PAGE_TOKENS).as_ptr() } else { std::ptr::null() };
                self.attend_segment::<_, E>(s, queries, start..end, page, after, scratch);
                let parts = scratch.segment.chunks_exact(self.state_len());
                for (state, part) in states.chunks_exact_mut(self.state_len()).zip(parts) {
                    self.fold_with(s, state, part);
                }
                start = end;
            }
        }))
    }

    /// Leaves each query's state over `positions`, which lie in one segment, in the scratch.
    #[inline(always)]
    fn attend_segment<'a, S: Simd, E: Element>(
        &self,
        s: S,
        queries: Queries,
        positions: Range<usize>,
        page: &dyn Fn(usize) -> &'a [u8],
        page_after: *const u8,
        Scratch { scores, segment }: &mut Scratch,
    ) {
        let (rows, width) = (queries.values.len() / self.head_dim, self.width());
        let first_page = positions.start / PAGE_TOKENS;
        let (origin, count) =
            (first_page * PAGE_TOKENS, positions.end.div_ceil(PAGE_TOKENS) - first_page);
        let pages: [_; SEGMENT_TOKENS / PAGE_TOKENS] =
            std::array::from_fn(|i| self.view::<E>(page(first_page + i.min(count - 1))));
        let pages = &pages[..count];

        for (i, page) in pages.iter().enumerate() {
            let product = Product {
                rows,
                depth: self.head_dim,
                width: PAGE_TOKENS,
                factors: queries.values,
                factor_stride: self.head_dim,
                cached: page.keys,
                sums: &mut scores[i * PAGE_TOKENS..],
                sum_stride: SEGMENT_TOKENS,
                overwrite: true,
                upcoming: pages.get(i + 1).map_or(pages[0].values, |next| next.keys).as_ptr(),
            };
            product.run(s);
        }

        let states = segment.chunks_exact_mut(self.state_len());
        for (row, (scores, state)) in
            scores.chunks_exact_mut(SEGMENT_TOKENS).zip(states).enumerate()
        {
            let scores = &mut scores[..count * PAGE_TOKENS];
            if E::SCALED {
                for (scores, page) in scores.chunks_exact_mut(PAGE_TOKENS).zip(pages) {
                    update!(s, score in scores, scale in page.scales => s.mul(score, scale));
                }
            }
            let position = queries.position + row / queries.heads;
            let seen = visible(position..position + 1, queries.window);
            let [start, end] = [seen.start, seen.end]
                .map(|edge| edge.clamp(positions.start, positions.end) - origin);
            scores[..start].fill(f32::NEG_INFINITY);
            scores[end..].fill(f32::NEG_INFINITY);
            (state[width], state[width + 1]) = softmax_weights(s, scores);
            if E::SCALED {
                for (weights, page) in scores.chunks_exact_mut(PAGE_TOKENS).zip(pages) {
                    update!(s, weight in weights, scale in page.scales[PAGE_TOKENS..] => s.mul(weight, scale));
                }
            }
        }

        for (i, page) in pages.iter().enumerate() {
            // Slots outside `positions` may hold anything, so they are skipped, not weighted by 0.
            let page_start = origin + i * PAGE_TOKENS;
            let slots = positions.start.saturating_sub(page_start)
                ..PAGE_TOKENS.min(positions.end - page_start);
            let after = if page_after.is_null() { page.values.as_ptr() } else { page_after.cast() };
            let product = Product {
                rows,
                depth: slots.len(),
                width,
                factors: &scores[i * PAGE_TOKENS + slots.start..],
                factor_stride: SEGMENT_TOKENS,
                cached: &page.values[slots.start * width..],
                sums: segment,
                sum_stride: self.state_len(),
                overwrite: i == 0,
                upcoming: pages.get(i + 1).map_or(after, |next| next.values.as_ptr()),
            };
            product.run(s);
        }
    }

    #[inline(always)]
    fn fold_with<S: Simd>(&self, s: S, state: &mut [f32], part: &[f32]) {
        let width = self.width();
        let (old, new) = (state[width], part[width]);
        if part[width + 1] == 0.0 {
            return;
        }
        let (keep, add) =
            if old < new { ((old - new).exp(), 1.0) } else { (1.0, (new - old).exp()) };
        state[width] = old.max(new);
        state[width + 1] = state[width + 1] * keep + part[width + 1] * add;
        update!(s, x in &mut state[..width], y in part => s.mul_add(x, s.splat(keep), s.mul(y, s.splat(add))));
    }

    /// Folds the state of the next segment into `state`.
    pub fn fold(&self, state: &mut [f32], next: &[f32]) {
        dispatch!(self.isa, |s| self.fold_with(s, state, next))
    }

    /// Writes the result of a query whose state covers all that it can see. `sink` is one more
    /// score, which has no value.
    pub fn finish(&self, state: &[f32], sink: Option<f32>, result: &mut [f32]) {
        let (max, total) = (state[self.width()], state[self.width() + 1]);
        result.copy_from_slice(&state[..self.head_dim]);
        self.isa.scale(result, 1.0 / (total + sink.map_or(0.0, |sink| (sink - max).exp())));
    }
}

/// Replaces whole vectors of scores by `exp(score - max)`, and returns `max` and their sum.
#[inline(always)]
fn softmax_weights<S: Simd>(s: S, scores: &mut [f32]) -> (f32, f32) {
    // Starting from a finite number makes the weights of a fully masked row 0, not NaN.
    let mut max = s.splat(f32::MIN);
    for chunk in scores.chunks_exact(S::LANES) {
        max = s.max(s.read(chunk), max);
    }
    let (max, mut sum) = (s.max_lanes(max), s.splat(0.0));
    for chunk in scores.chunks_exact_mut(S::LANES) {
        let weights = exp(s, s.sub(s.read(chunk), s.splat(max)));
        sum = s.add(sum, weights);
        s.write(chunk, weights);
    }
    (max, s.sum_lanes(sum))
}
