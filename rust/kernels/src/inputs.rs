//! Rows of activations, rounded for a matrix product.

use citric_formats::{BLOCK, GROUP};

use crate::Isa;
use crate::block::{Block, GROUP_BLOCKS};
use crate::elementwise::{max_magnitude, update};
use crate::simd::Simd;

/// How activations are rounded before they meet a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    /// To int8, with a scale for each block of 32, so that an outlier coarsens only its own block.
    Blocks,
    /// As [`Rounding::Blocks`], and followed by this many more values that stay floats.
    BlocksAndFloats(usize),
    /// To int8, with a scale for each group of 128, for a format that has whole groups. The kernel
    /// then leaves the integers a quarter as often.
    Groups,
    /// To int8, with one scale for the row, as ternary models are trained. The row's largest
    /// magnitude counts as at least `floor`.
    Token { floor: f32 },
    /// As [`Rounding::Token`], for a trellis. The scale also keeps the magnitudes of each eight values
    /// that share a narrow sum within 511 together, which seldom binds after a rotation.
    BoundedToken,
    /// Kept as floats for a float matrix, after [`Rounding::Token`] if a floor is given.
    Float { token_floor: Option<f32> },
}

const BLOCK_WORDS: usize = size_of::<Block>() / size_of::<f32>();

impl Rounding {
    /// How many values a row has after its columns.
    pub fn floats(self) -> usize {
        if let Self::BlocksAndFloats(floats) = self { floats } else { 0 }
    }

    /// How many words hold a row of `cols` rounded activations.
    pub fn row_words(self, cols: usize) -> usize {
        match self {
            Self::Blocks | Self::BlocksAndFloats(_) | Self::Groups => {
                cols.div_ceil(BLOCK) * BLOCK_WORDS + self.floats()
            }
            // The sum of the whole row follows the blocks.
            Self::Token { .. } | Self::BoundedToken => cols.div_ceil(BLOCK) * BLOCK_WORDS + 1,
            Self::Float { .. } => cols,
        }
    }
}

/// Rows that [`Isa::round`] has written, one after the other.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub(crate) words: &'a [f32],
    pub(crate) cols: usize,
    pub(crate) rounding: Rounding,
}

impl<'a> Inputs<'a> {
    pub fn new(words: &'a [f32], cols: usize, rounding: Rounding) -> Self {
        assert!(words.len().is_multiple_of(rounding.row_words(cols)));
        Self { words, cols, rounding }
    }

    pub fn tokens(&self) -> usize {
        self.words.len() / self.row_words()
    }

    pub fn slice(self, tokens: std::ops::Range<usize>) -> Self {
        Self {
            words: &self.words[tokens.start * self.row_words()..tokens.end * self.row_words()],
            ..self
        }
    }

    /// The values that a token's row stands for.
    pub fn values(&self, token: usize) -> Vec<f64> {
        let (row, cols) = (self.slice(token..token + 1).words, self.cols);
        let widened = |floats: &'a [f32]| floats.iter().copied().map(f64::from);
        if let Rounding::Float { .. } = self.rounding {
            return widened(row).collect();
        }
        let (blocks, rest) = row.split_at(Rounding::Blocks.row_words(cols));
        let values = |block: &Block| block.values.map(|x| f64::from(x) * f64::from(block.scale));
        let rounded = bytemuck::cast_slice(blocks).iter().flat_map(values).take(cols);
        rounded.chain(widened(&rest[..self.rounding.floats()])).collect()
    }

    pub(crate) fn row_words(&self) -> usize {
        self.rounding.row_words(self.cols)
    }

    /// The scale and the sum of a row in [`Rounding::Token`].
    #[inline(always)]
    pub(crate) fn token_scale_and_sum(row: &[f32]) -> (f32, f32) {
        let first: &Block = bytemuck::from_bytes(bytemuck::cast_slice(&row[..BLOCK_WORDS]));
        (first.scale, row[row.len() - 1])
    }
}

impl Isa {
    /// Rounds a row into [`Rounding::row_words`] words. A value that is not finite makes a NaN
    /// scale, so that it shows in the results.
    pub fn round(self, rounding: Rounding, x: &[f32], words: &mut [f32]) {
        let (x, floats) = x.split_at(x.len() - rounding.floats());
        assert_eq!(words.len(), rounding.row_words(x.len()));
        let (words, kept) = words.split_at_mut(words.len() - floats.len());
        kept.copy_from_slice(floats);
        dispatch!(self, |s| match rounding {
            Rounding::Blocks | Rounding::BlocksAndFloats(_) => {
                round_blocks(s, x, None, bytemuck::cast_slice_mut(words));
            }
            Rounding::Groups => round_groups(s, x, bytemuck::cast_slice_mut(words)),
            Rounding::Token { floor } => {
                round_token(s, x, int8_factor(max_magnitude(s, x), floor), words);
            }
            Rounding::BoundedToken => {
                round_token(s, x, int8_factor(max_magnitude(s, x), bounding_floor(s, x)), words);
            }
            Rounding::Float { token_floor } => {
                words.copy_from_slice(x);
                if let Some(floor) = token_floor {
                    let factor = s.splat(int8_factor(max_magnitude(s, x), floor));
                    update!(s, x in words => s.div(s.round(s.mul(x, factor)), factor));
                }
            }
        })
    }
}

/// Keeps the factor finite where all values are zero.
pub(crate) const TINY: f32 = 1e-20;

/// What brings `magnitude` to 127. NaN stays NaN.
#[inline(always)]
pub(crate) fn int8_factor(magnitude: f32, floor: f32) -> f32 {
    127.0 / if magnitude < floor { floor } else { magnitude }
}

#[inline(always)]
fn round_token<S: Simd>(s: S, x: &[f32], factor: f32, words: &mut [f32]) {
    let (sum, blocks) = words.split_last_mut().expect("the row ends with its sum");
    *sum = round_blocks(s, x, Some(factor), bytemuck::cast_slice_mut(blocks));
}

/// The least magnitude that 127 may stand for in [`Rounding::BoundedToken`].
#[inline(always)]
fn bounding_floor<S: Simd>(s: S, x: &[f32]) -> f32 {
    /// Rounding can add a half to each of the eight.
    const MOST: f32 = 511.0 - 4.0;
    let (halves, rest) = x.as_chunks::<{ BLOCK / 2 }>();
    let mut last = [0.0; BLOCK / 2];
    last[..rest.len()].copy_from_slice(rest);
    let mut largest = narrow_magnitudes(s, &last);
    for half in halves {
        largest = s.max(narrow_magnitudes(s, half), largest);
    }
    (s.max_lanes(largest) * (127.0 / MOST)).max(TINY)
}

/// In each lane, the magnitudes of eight values that share a narrow sum: a pair from each quad. Every
/// backend adds them in the same order.
#[inline(always)]
fn narrow_magnitudes<S: Simd>(s: S, half: &[f32; BLOCK / 2]) -> S::F {
    let mut sums = [s.splat(0.0); 4];
    for (sum, x) in sums.iter_mut().zip(half.chunks_exact(S::LANES)) {
        *sum = s.abs(s.read(x));
    }
    unroll!(distance in [8, 4, 1] {
        let apart = distance / S::LANES;
        if apart == 0 {
            sums[0] = s.add(sums[0], s.swap_lanes(sums[0], distance));
        }
        for index in 0..apart {
            sums[index] = s.add(sums[index], sums[index + apart]);
        }
    });
    sums[0]
}

#[inline(always)]
fn round_groups<S: Simd>(s: S, x: &[f32], blocks: &mut [Block]) {
    for (x, blocks) in x.chunks(GROUP).zip(blocks.chunks_mut(GROUP_BLOCKS)) {
        blocks[0].scale = int8_factor(max_magnitude(s, x), TINY);
    }
    for (x, blocks) in x.chunks(GROUP).zip(blocks.chunks_mut(GROUP_BLOCKS)) {
        let (factor, scale) = (s.splat(blocks[0].scale), blocks[0].scale.recip());
        let mut sums = s.splat(0.0);
        for (x, block) in x.chunks(BLOCK).zip(&mut *blocks) {
            for at in (0..BLOCK).step_by(S::LANES) {
                let rounded = s.round(s.mul(s.read(x.get(at..).unwrap_or_default()), factor));
                // SAFETY: a block is a whole number of vectors.
                unsafe { s.store_i8(block.values.as_mut_ptr().add(at), rounded) };
                sums = s.add(sums, rounded);
            }
            block.scale = scale;
        }
        blocks[blocks.len() - 1].sum = s.sum_lanes(sums) * scale;
    }
}

/// Rounds by `factor`, or else by each block's own. Returns the sum of the rounded values.
#[inline(always)]
fn round_blocks<S: Simd>(s: S, x: &[f32], factor: Option<f32>, blocks: &mut [Block]) -> f32 {
    let (whole, rest) = x.as_chunks::<BLOCK>();
    let (whole_blocks, last) = blocks.split_at_mut(whole.len());
    round_values(s, whole, factor, whole_blocks);
    if !rest.is_empty() {
        let mut padded = [0.0; BLOCK];
        padded[..rest.len()].copy_from_slice(rest);
        round_values(s, &[padded], factor, last);
    }
    let mut total = 0;
    for block in blocks {
        total += add_sums(s, block);
    }
    total as f32
}

/// Sets the blocks' values and scales. Short passes let the CPU overlap many blocks: done one by
/// one, they take three times as long on Zen 3.
#[inline(always)]
fn round_values<S: Simd>(s: S, x: &[[f32; BLOCK]], factor: Option<f32>, blocks: &mut [Block]) {
    if factor.is_none() {
        for (x, block) in x.iter().zip(&mut *blocks) {
            block.scale = int8_factor(max_magnitude(s, x), TINY);
        }
    }
    for (x, block) in x.iter().zip(blocks) {
        let factor = factor.unwrap_or(block.scale);
        for vector in 0..BLOCK / S::LANES {
            let scaled = s.mul(s.read(&x[vector * S::LANES..]), s.splat(factor));
            // SAFETY: a block is a whole number of vectors.
            unsafe { s.store_i8(block.values.as_mut_ptr().add(vector * S::LANES), scaled) };
        }
        block.scale = factor.recip();
    }
}

/// Sets a block's sums, and returns that of its values.
#[inline(always)]
fn add_sums<S: Simd>(s: S, block: &mut Block) -> i32 {
    let (ones, mut sums) = (s.splat_word(0x0101_0101), s.splat_word(0));
    for quad in 0..BLOCK / 4 {
        if quad == BLOCK / 8 {
            block.negated_first_half = s.first_word(s.scale_sums(sums, -1));
        }
        sums = s.dot(sums, ones, s.splat_word(block.quad(quad)));
    }
    block.negated_sum = s.first_word(s.scale_sums(sums, -1));
    let sum = s.first_word(s.widen(sums)) as i32;
    block.sum = sum as f32 * block.scale;
    sum
}
