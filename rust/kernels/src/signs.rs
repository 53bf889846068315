//! Matrices of one bit a weight, multiplied by table look-ups. The sketch head is one.
//!
//! Rows come in *bands* of 64. The layout is the same for every instruction set:
//!
//! ```text
//! band = 64 f32 scales, then for each 8 columns a line of 64 bytes
//! line: byte 4 (r % 16) + r / 16 has the signs of row r, lowest bit first, 1 for positive
//! ```
//!
//! A query becomes a table of 16 sums for each 4 columns, so one byte shuffle does the work of
//! 4 multiplications for each of 32 or 64 rows.

use citric_formats::BLOCK;

use crate::Isa;
use crate::arch::Simd;

pub const BAND: usize = 64;

/// A block's eight entries are added up in one byte.
const MAX_ENTRY: u8 = u8::MAX / 8;

/// A row's entries are added up in 16 bits.
pub const MAX_COLS: usize = 256 * BLOCK;

const SCALE_BYTES: usize = BAND * size_of::<f32>();
const BLOCK_BYTES: usize = BAND * BLOCK / 8;

pub fn band_bytes(cols: usize) -> usize {
    SCALE_BYTES + cols.div_ceil(BLOCK) * BLOCK_BYTES
}

/// Makes row `row` of a band `scale` times the signs of `weights`.
pub fn pack_row(band: &mut [u8], row: usize, scale: f32, weights: &[f32]) {
    let (scales, lines) = band.split_at_mut(SCALE_BYTES);
    scales.as_chunks_mut().0[row] = scale.to_le_bytes();
    for (line, weights) in lines.chunks_exact_mut(BAND).zip(weights.chunks(8)) {
        line[4 * (row % 16) + row / 16] =
            weights.iter().rfold(0, |bits, &w| bits << 1 | u8::from(w > 0.0));
    }
}

/// A vector to multiply by: a row's dot product is `step * Σ entries + offset`.
#[derive(Default)]
pub struct Tables {
    blocks: Vec<[[u8; 16]; 8]>,
    step: f32,
    offset: f32,
}

impl Tables {
    /// Rounds the sums of `query`, which is whole blocks long. `bias` joins each dot product
    /// before the row's scale does.
    pub fn set(&mut self, query: &[f32], bias: f32) {
        assert!(query.len().is_multiple_of(BLOCK) && query.len() <= MAX_COLS);
        let quads = query.as_chunks::<4>().0;
        let reach = |quad: &[f32; 4]| quad.iter().map(|x| x.abs()).sum::<f32>();
        self.step = 2.0 * quads.iter().map(reach).fold(1e-20, f32::max) / f32::from(MAX_ENTRY);
        self.offset = bias - quads.iter().map(reach).sum::<f32>();
        self.blocks.resize(query.len() / BLOCK, Default::default());
        let factor = 1.0 / self.step;
        for (table, quad) in self.blocks.as_flattened_mut().iter_mut().zip(quads) {
            // Adding 2²³ leaves the nearest whole number in the low bits.
            let mut sums = [reach(quad) * factor; 16];
            for (bit, x) in quad.iter().enumerate() {
                for (signs, sum) in sums.iter_mut().enumerate() {
                    *sum += x * factor * if signs >> bit & 1 == 1 { 1.0 } else { -1.0 };
                }
            }
            *table = sums.map(|sum| (sum.abs() + 8_388_608.0).to_bits() as u8);
        }
    }
}

impl Isa {
    /// Adds to `scores` the product of each row of `bands` with a query.
    pub fn add_sign_products(self, bands: &[u8], tables: &Tables, scores: &mut [f32]) {
        let stride = band_bytes(tables.blocks.len() * BLOCK);
        assert!(scores.len().is_multiple_of(BAND) && bands.len() == scores.len() / BAND * stride);
        dispatch!(self, |s| for (band, scores) in
            bands.chunks_exact(stride).zip(scores.as_chunks_mut().0)
        {
            add_band(s, band, tables, scores);
        })
    }
}

#[inline(always)]
fn add_band<S: Simd>(s: S, band: &[u8], tables: &Tables, scores: &mut [f32; BAND]) {
    const MOST_VECTORS: usize = 4;
    const PREFETCH: usize = 2048;
    let (vectors, vector_bytes) = (BAND / 4 / S::LANES, 4 * S::LANES);
    let (scales, lines) = band.split_at(SCALE_BYTES);
    let (nibbles, bytes, halves) =
        (s.splat_word(0x0f0f_0f0f), s.splat_word(0x00ff_00ff), s.splat_word(0xffff));

    // The sums of each word's even bytes and of its odd bytes, in 16 bits each.
    let mut sums = [[s.splat_word(0); 2]; MOST_VECTORS];
    for (lines, tables) in lines.as_chunks::<BLOCK_BYTES>().0.iter().zip(&tables.blocks) {
        let mut entries = [s.splat_word(0); MOST_VECTORS];
        for line in 0..4 {
            s.prefetch(lines.as_ptr().wrapping_add(line * BAND + PREFETCH));
            for v in 0..vectors {
                // SAFETY: the block has four lines of `vectors` vectors.
                let signs =
                    unsafe { s.load_words(lines.as_ptr().add(line * BAND + v * vector_bytes)) };
                let low = s.look_up(&tables[2 * line], s.and(signs, nibbles));
                let high =
                    s.look_up(&tables[2 * line + 1], s.and(s.shift_right(signs, 4), nibbles));
                entries[v] = s.add_words(entries[v], s.add_words(low, high));
            }
        }
        for v in 0..vectors {
            sums[v][0] = s.add_words(sums[v][0], s.and(entries[v], bytes));
            sums[v][1] = s.add_words(sums[v][1], s.and(s.shift_right(entries[v], 8), bytes));
        }
    }
    for v in 0..vectors {
        for byte in 0..4 {
            let sum = s.and(s.shift_right(sums[v][byte % 2], 16 * (byte as u32 / 2)), halves);
            let dot = s.mul_add(s.to_float(sum), s.splat(tables.step), s.splat(tables.offset));
            let row = 16 * byte + v * S::LANES;
            // SAFETY: the vector from `row` on lies within the band's 64 scales.
            let scale = unsafe { s.load(scales.as_ptr().cast::<f32>().add(row)) };
            let score = s.mul_add(dot, scale, s.read(&scores[row..]));
            s.write(&mut scores[row..], score);
        }
    }
}
