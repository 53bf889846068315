//! Attention over an int8 cache, with the dot products of bytes that the matrices use.
//!
//! A query is rounded to int8 under one scale. Its weights, times the values' scales, are rounded
//! to 7 bits under a scale for each page.

use citric_formats::BLOCK;

use super::page::{HeadLayout, PAGE_TOKENS};
use super::segment::{PAGES, Queries, SEGMENT_TOKENS, Segment, Work, fill_outside};
use crate::block::Block;
use crate::codes::BLOCK_QUADS;
use crate::elementwise::{dot, update};
use crate::inputs::TINY;
use crate::simd::{MAX_LANES, Simd};
use crate::{Inputs, Rounding};

const QUERY_ROUNDING: Rounding = Rounding::Token { floor: TINY };
const BLOCK_WORDS: usize = size_of::<Block>() / size_of::<f32>();

/// Calls `$tile::<S, ROWS>(arguments, row)` to cover `$rows` rows.
macro_rules! for_tiles {
    ($rows:expr, $tile:ident::<$S:ident>($($argument:expr),*)) => {
        let mut row = 0;
        for_tiles!(@sizes [8, 6, 4, 3, 2, 1] $rows, row, $tile, $S, ($($argument,)* row));
    };
    (@sizes [$($size:literal),*] $rows:expr, $row:ident, $tile:ident, $S:ident, $arguments:tt) => {$(
        while const { $size <= $S::TILE_TOKENS } && $rows - $row >= $size {
            $tile::<$S, $size> $arguments;
            $row += $size;
        }
    )*};
}

/// The keys or the values of a page: lines that hold a quad for each lane.
#[derive(Clone, Copy)]
struct Lines<'a> {
    bytes: &'a [u8],
    /// What the first tile of rows prefetches, at the offsets that it reads here.
    upcoming: *const u8,
}

impl HeadLayout {
    pub(super) fn round_queries(&self, queries: Queries, work: &mut Work) {
        let (rows, words) =
            (queries.values.chunks_exact(self.head_dim), QUERY_ROUNDING.row_words(self.head_dim));
        work.factors.resize((rows.len() * PAGES).next_multiple_of(MAX_LANES)).fill(1.0);
        work.weights.resize(rows.len() * PAGES * BLOCK_WORDS);
        for (rounded, query) in
            work.queries.resize(rows.len() * words).chunks_exact_mut(words).zip(rows)
        {
            self.isa.round(QUERY_ROUNDING, query, rounded);
        }
    }

    /// Writes each query's state over a segment.
    #[inline(always)]
    pub(super) fn attend_integers<S: Simd>(
        &self,
        s: S,
        segment: &Segment,
        states: &mut [f32],
        Work { scores, queries, factors, weights }: &mut Work,
    ) {
        let (width, state_len) = (self.width(), self.state_len());
        let (rows, weights) =
            (states.len() / state_len, bytemuck::cast_slice_mut::<_, Block>(weights));
        let queries = Inputs::new(queries, self.head_dim, QUERY_ROUNDING);
        let scales = |page| bytemuck::cast_slice::<_, [f32; PAGE_TOKENS]>(self.scales(page));

        for (i, &page) in segment.pages().iter().enumerate() {
            let keys =
                Lines { bytes: &page[..PAGE_TOKENS * width], upcoming: segment.after_keys(i) };
            // The scales follow the keys.
            for line in (keys.bytes.len()..self.values_start()).step_by(64) {
                s.prefetch(page[line..].as_ptr());
            }
            for_tiles!(
                rows,
                score::<S>(s, keys, &scales(page)[0], queries, &mut scores[i * PAGE_TOKENS..])
            );
        }

        segment.weigh(s, scores, states, width);
        let mut value_scales = [[0.0; PAGE_TOKENS]; PAGES];
        for (own, &page) in value_scales.iter_mut().zip(segment.pages()) {
            *own = scales(page)[1];
        }
        // The scales of slots that were never written may be NaN.
        fill_outside(value_scales.as_flattened_mut(), segment.slots.clone(), 0.0);
        round_weights(s, scores, &value_scales[..segment.pages().len()], factors, weights);

        for (i, page) in segment.pages().iter().enumerate() {
            let values =
                Lines { bytes: &page[self.values_start()..], upcoming: segment.after_values(i) };
            for_tiles!(rows, add_values::<S>(s, values, &weights[i * rows..], states, state_len));
        }
    }
}

/// Multiplies each query's weights by the values' scales, and rounds them into `blocks`.
#[inline(always)]
fn round_weights<S: Simd>(
    s: S,
    weights: &mut [f32],
    value_scales: &[[f32; PAGE_TOKENS]],
    factors: &mut [f32],
    blocks: &mut [Block],
) {
    let weights = bytemuck::cast_slice_mut::<_, [[f32; PAGE_TOKENS]; PAGES]>(weights);
    let (rows, used) = (weights.len(), weights.len() * value_scales.len());
    let pages = value_scales.iter().zip(factors.chunks_exact_mut(rows));
    for (page, (scales, largest)) in pages.enumerate() {
        for (weights, largest) in weights.iter_mut().zip(largest) {
            let mut max = s.splat(TINY);
            for at in (0..PAGE_TOKENS).step_by(S::LANES) {
                let scaled = s.mul(s.read(&weights[page][at..]), s.read(&scales[at..]));
                s.write(&mut weights[page][at..], scaled);
                max = s.max(max, scaled);
            }
            *largest = s.max_lanes(max);
        }
    }
    update!(s, largest in &mut factors[..used.next_multiple_of(S::LANES)] => s.div(s.splat(127.0), largest));
    let pages = blocks[..used].chunks_exact_mut(rows).zip(factors.chunks_exact(rows));
    for (page, (blocks, factors)) in pages.enumerate() {
        // A value that is not finite has a NaN scale, which must show in the results.
        let poison = dot(s, &value_scales[page], &[0.0; PAGE_TOKENS]);
        for ((block, factor), weights) in blocks.iter_mut().zip(factors).zip(&*weights) {
            for at in (0..PAGE_TOKENS).step_by(S::LANES) {
                let scaled = s.mul(s.read(&weights[page][at..]), s.splat(*factor));
                // SAFETY: a block is as long as a page, and a whole number of vectors.
                unsafe { s.store_i8(block.values.as_mut_ptr().add(at), scaled) };
            }
            block.scale = factor.recip() + poison;
        }
    }
}

impl Lines<'_> {
    /// Two vectors from byte `at` on.
    #[inline(always)]
    fn read<S: Simd>(self, s: S, at: usize, prefetches: bool) -> [S::W; 2] {
        let bytes = &self.bytes[at..at + 8 * S::LANES];
        for line in (0..if prefetches { 8 * S::LANES } else { 0 }).step_by(64) {
            s.prefetch_weights(self.upcoming.wrapping_add(at + line));
        }
        // SAFETY: `bytes` holds two vectors.
        unsafe { [s.load_words(bytes.as_ptr()), s.load_words(bytes.as_ptr().add(4 * S::LANES))] }
    }
}

/// Writes the scores of `R` queries from `first` on, for one page.
#[inline(always)]
fn score<S: Simd, const R: usize>(
    s: S,
    keys: Lines,
    key_scales: &[f32; PAGE_TOKENS],
    queries: Inputs,
    scores: &mut [f32],
    first: usize,
) {
    enable!(s, {
        let words = queries.row_words();
        let rows: [&[f32]; R] =
            std::array::from_fn(|r| &queries.words[(first + r) * words..][..words]);
        let blocks = rows.map(|row| bytemuck::cast_slice::<_, Block>(&row[..words - 1]));
        for slot in (0..PAGE_TOKENS).step_by(2 * S::LANES) {
            let mut dots = [[s.splat_word(0); 2]; R];
            for r in 0..if S::SIGNED_BYTES { 0 } else { R } {
                dots[r] = [s.splat_word((-128 * rows[r][words - 1] as i32) as u32); 2];
            }
            for (index, bytes) in keys.bytes.chunks_exact(BLOCK * PAGE_TOKENS).enumerate() {
                let lines =
                    Lines { bytes, upcoming: keys.upcoming.wrapping_add(index * bytes.len()) };
                let inputs: [&Block; R] = std::array::from_fn(|r| &blocks[r][index]);
                unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                    let codes = lines.read(s, 4 * (quad * PAGE_TOKENS + slot), first == 0);
                    for r in 0..R {
                        for v in 0..2 {
                            dots[r][v] = s.dot_bytes(dots[r][v], codes[v], inputs[r], quad);
                        }
                    }
                });
            }
            for r in 0..R {
                let scores = &mut scores[(first + r) * SEGMENT_TOKENS..][..PAGE_TOKENS];
                for v in 0..2 {
                    let at = slot + v * S::LANES;
                    let scales = s.mul(s.read(&key_scales[at..]), s.splat(blocks[r][0].scale));
                    s.write(&mut scores[at..], s.mul(s.to_float(dots[r][v]), scales));
                }
            }
        }
    })
}

/// Adds one page's weighted values to the states of `R` queries from `first` on.
#[inline(always)]
fn add_values<S: Simd, const R: usize>(
    s: S,
    values: Lines,
    weights: &[Block],
    states: &mut [f32],
    state_len: usize,
    first: usize,
) {
    enable!(s, {
        let weights: &[Block; R] = weights[first..].first_chunk().expect("the rows have weights");
        for (index, bytes) in values.bytes.chunks_exact(BLOCK * PAGE_TOKENS).enumerate() {
            let lines =
                Lines { bytes, upcoming: values.upcoming.wrapping_add(index * bytes.len()) };
            for dim in (0..BLOCK).step_by(2 * S::LANES) {
                let mut dots = [[s.splat_word(0); 2]; R];
                unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] if < BLOCK_QUADS, {
                    let line = lines.read(s, 4 * (quad * BLOCK + dim), first == 0);
                    for r in 0..R {
                        let weights = s.splat_word(weights[r].quad(quad));
                        for v in 0..2 {
                            dots[r][v] = match S::NARROW_SUMS {
                                true => s.add_words(dots[r][v], s.widen(s.dot(s.splat_word(0), weights, line[v]))),
                                false => s.dot(dots[r][v], weights, line[v]),
                            };
                        }
                    }
                });
                for r in 0..R {
                    let sums = &mut states[(first + r) * state_len + index * BLOCK + dim..]
                        [..2 * S::LANES];
                    for (sums, dots) in sums.chunks_exact_mut(S::LANES).zip(dots[r]) {
                        s.write(
                            sums,
                            s.mul_add(s.to_float(dots), s.splat(weights[r].scale), s.read(sums)),
                        );
                    }
                }
            }
        }
    })
}
