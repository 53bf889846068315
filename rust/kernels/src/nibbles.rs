//! Rows of four bits a weight that are multiplied one at a time, in any order.
//!
//! A code `c` stands for `c - 7.5`. The layout is the same for every instruction set: each line of
//! 64 bytes has 64 columns in its low halves, and the next 64 in its high halves.

use crate::Isa;
use crate::inputs::TINY;
use crate::simd::Simd;

/// The code that would stand for zero.
pub const ZERO_CODE: f32 = 7.5;

const LINE: usize = 64;

pub fn row_bytes(cols: usize) -> usize {
    cols.div_ceil(2 * LINE) * LINE
}

/// Packs codes below 16 into [`row_bytes`] zeroed bytes.
pub fn pack_row(codes: &[u8], row: &mut [u8]) {
    for (half, codes) in codes.chunks(LINE).enumerate() {
        for (byte, code) in row[half / 2 * LINE..].iter_mut().zip(codes) {
            *byte |= code << (4 * (half % 2));
        }
    }
}

/// A vector to multiply by, rounded to int8 and padded with zeros.
#[derive(Default)]
pub struct Query {
    lines: Vec<[[i8; LINE]; 2]>,
    step: f32,
    sum: f32,
}

impl Query {
    pub fn set(&mut self, x: &[f32]) {
        self.step = x.iter().fold(TINY, |max, x| x.abs().max(max)) / 127.0;
        self.lines.clear();
        self.lines.resize(row_bytes(x.len()) / LINE, [[0; LINE]; 2]);
        let values = self.lines.as_flattened_mut().as_flattened_mut();
        values.iter_mut().zip(x).for_each(|(value, x)| *value = (x / self.step).round() as i8);
        self.sum = values.iter().map(|&value| i32::from(value)).sum::<i32>() as f32;
    }

    /// The distance between two values that rounding can give.
    pub fn step(&self) -> f32 {
        self.step
    }
}

impl Isa {
    /// The dot product of a packed row and a query.
    pub fn nibble_product(self, row: &[u8], query: &Query) -> f32 {
        assert_eq!(row.len(), query.lines.len() * LINE);
        let sum = dispatch!(self, |s| sum_products(s, row.as_chunks().0, &query.lines));
        (sum - ZERO_CODE * query.sum) * query.step
    }
}

#[inline(always)]
fn sum_products<S: Simd>(s: S, row: &[[u8; LINE]], query: &[[[i8; LINE]; 2]]) -> f32 {
    let (low_halves, mut total) = (s.splat_word(0x0f0f_0f0f), s.splat_word(0));
    for (line, [first, second]) in row.iter().zip(query) {
        for at in (0..LINE).step_by(4 * S::LANES) {
            // SAFETY: a line is a whole number of vectors.
            let (codes, first, second) = unsafe {
                (
                    s.load_words(line.as_ptr().add(at)),
                    s.load_words(first.as_ptr().add(at).cast()),
                    s.load_words(second.as_ptr().add(at).cast()),
                )
            };
            let sums = s.dot(s.splat_word(0), s.and(codes, low_halves), first);
            let sums = s.dot(sums, s.and(s.shift_right(codes, 4), low_halves), second);
            total = s.add_words(total, s.widen(sums));
        }
    }
    s.sum_lanes(s.to_float(total))
}
