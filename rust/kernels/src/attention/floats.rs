//! Attention over a cache of floats or halves.

use super::page::{Element, HeadLayout, PAGE_TOKENS};
use super::product::Product;
use super::segment::{SEGMENT_TOKENS, Segment, Work};
use crate::simd::Simd;

impl HeadLayout {
    /// Writes each query's state over a segment.
    #[inline(always)]
    pub(super) fn attend_floats<S: Simd, E: Element>(
        &self,
        s: S,
        segment: &Segment,
        states: &mut [f32],
        Work { scores, .. }: &mut Work,
    ) {
        let (queries, width) = (segment.queries.values, self.width());
        let rows = queries.len() / self.head_dim;
        for (i, page) in segment.pages().iter().enumerate() {
            let product = Product {
                rows,
                depth: self.head_dim,
                width: PAGE_TOKENS,
                factors: queries,
                factor_stride: self.head_dim,
                cached: bytemuck::cast_slice::<_, E>(&page[..self.values_start()]),
                sums: &mut scores[i * PAGE_TOKENS..],
                sum_stride: SEGMENT_TOKENS,
                overwrite: true,
                upcoming: segment.after_keys(i).cast(),
            };
            product.run(s);
        }

        segment.weigh(s, scores, states, width);

        for (i, page) in segment.pages().iter().enumerate() {
            // Slots outside the segment's may hold anything, so they are skipped, not weighted by 0.
            let start = i * PAGE_TOKENS;
            let slots = segment.slots.start.saturating_sub(start)
                ..PAGE_TOKENS.min(segment.slots.end - start);
            let product = Product {
                rows,
                depth: slots.len(),
                width,
                factors: &scores[start + slots.start..],
                factor_stride: SEGMENT_TOKENS,
                cached: &bytemuck::cast_slice::<_, E>(&page[self.values_start()..])
                    [slots.start * width..],
                sums: states,
                sum_stride: self.state_len(),
                overwrite: i == 0,
                upcoming: segment.after_values(i).cast(),
            };
            product.run(s);
        }
    }
}
