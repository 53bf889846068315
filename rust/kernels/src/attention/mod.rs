//! Attention over a paged cache.
//!
//! Positions are cut into *segments* at fixed multiples of 128. A query's softmax is taken within
//! each segment, and the segments are folded together in order. The bits of the result are thus
//! the same whether one worker does all segments for many queries, or many workers do one each.

mod floats;
mod integers;
mod page;
mod product;
mod segment;

use std::ops::Range;

use half::f16;
pub use page::{CacheType, HeadLayout, PAGE_TOKENS};
pub use segment::{Queries, SEGMENT_TOKENS, visible};

use crate::Floats;
use crate::elementwise::update;
use crate::simd::Simd;
use segment::{Segment, Work};

#[derive(Default)]
pub struct Scratch {
    /// The states over one segment.
    latest: Floats,
    work: Work,
}

impl HeadLayout {
    /// Writes each query's state over `positions`, which must not cut a segment short of what the
    /// queries can see. `page(n)` gives this head's bytes for positions from `n * PAGE_TOKENS` on.
    ///
    /// If `states` has room, each segment gets states of its own, to be [folded](Self::fold) later.
    pub fn attend<'a>(
        &self,
        queries: Queries,
        positions: Range<usize>,
        page: &dyn Fn(usize) -> &'a [u8],
        states: &mut [f32],
        Scratch { latest, work }: &mut Scratch,
    ) {
        let len = queries.values.len() / self.head_dim * self.state_len();
        let segments = positions.start / SEGMENT_TOKENS..positions.end.div_ceil(SEGMENT_TOKENS);
        let are_apart = states.len() == segments.len() * len;
        assert!(are_apart || states.len() == len);
        work.scores.resize(len / self.state_len() * SEGMENT_TOKENS);
        if self.cache_type == CacheType::Int8 {
            self.round_queries(queries, work);
        }
        dispatch!(self.isa, |s| for (done, index) in segments.enumerate() {
            let segment = Segment::new(self, queries, index, &positions, page);
            let is_direct = are_apart || done == 0;
            let own = if is_direct { &mut states[done * len..][..len] } else { latest.resize(len) };
            match self.cache_type {
                CacheType::F32 => self.attend_floats::<_, f32>(s, &segment, own, work),
                CacheType::F16 => self.attend_floats::<_, f16>(s, &segment, own, work),
                CacheType::Int8 => self.attend_integers(s, &segment, own, work),
            }
            if !is_direct {
                let parts = latest.chunks_exact(self.state_len());
                for (state, part) in states.chunks_exact_mut(self.state_len()).zip(parts) {
                    self.fold_with(s, state, part);
                }
            }
        })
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
