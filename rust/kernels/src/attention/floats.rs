//! Attention over a cache of floats or halves.

use super::page::{Element, HeadLayout, PAGE_TOKENS};
use super::product::Product;
use super::read_ahead::ReadAhead;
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
        let (rows, pages) = (queries.len() / self.head_dim, segment.pages());
        // The products take most of the time here, so each prefetches for the one after it.
        let (keys, values) =
            (|page: &&[u8]| page.as_ptr(), |page: &&[u8]| page[self.values_start()..].as_ptr());
        let next_keys = segment.next_pages().first().unwrap_or(&pages[0]).as_ptr();
        if segment.is_cold {
            ReadAhead::new(&[&pages[0][..self.values_start()]], 1).take_turns(s, 1);
        }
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
                upcoming: pages.get(i + 1).map_or(values(&pages[0]), keys).cast(),
            };
            product.run(s);
        }

        segment.weigh(s, scores, states, width, &ReadAhead::new(&[], 1));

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
                upcoming: pages.get(i + 1).map_or(next_keys, values).cast(),
            };
            product.run(s);
        }
    }
}
