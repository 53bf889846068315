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
use crate::simd::Simd;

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
    /// Rounds the sums of `query`, which is whole blocks long.
    pub fn set(&mut self, query: &[f32]) {
        assert!(query.len().is_multiple_of(BLOCK) && query.len() <= MAX_COLS);
        let quads = query.as_chunks::<4>().0;
        let amplitude = |quad: &[f32; 4]| quad.iter().map(|x| x.abs()).sum::<f32>();
        self.step = 2.0 * quads.iter().map(amplitude).fold(1e-20, f32::max) / f32::from(MAX_ENTRY);
        self.offset = -quads.iter().map(amplitude).sum::<f32>();
        self.blocks.resize(query.len() / BLOCK, Default::default());
        let factor = 1.0 / self.step;
        for (table, quad) in self.blocks.as_flattened_mut().iter_mut().zip(quads) {
            // Adding 2²³ leaves the nearest whole number in the low bits.
            let mut sums = [amplitude(quad) * factor; 16];
            for (bit, x) in quad.iter().enumerate() {
                for (signs, sum) in sums.iter_mut().enumerate() {
                    *sum += x * factor * if signs >> bit & 1 == 1 { 1.0 } else { -1.0 };
                }
            }
            *table = sums.map(|sum| (sum.abs() + 8_388_608.0).to_bits() as u8);
        }
    }

    /// The distance between two values that the sum of four columns can be rounded to.
    pub fn step(&self) -> f32 {
        self.step
    }
}

impl Isa {
    /// Adds the product of each row of `bands` with each query to `scores`, `[query][row]`.
    pub fn add_sign_products(self, bands: &[u8], queries: &[Tables], scores: &mut [f32]) {
        let Some(blocks) = queries.first().map(|tables| tables.blocks.len()) else { return };
        let stride = band_bytes(blocks * BLOCK);
        let rows = bands.len() / stride * BAND;
        assert!(
            scores.len() == queries.len() * rows
                && queries.iter().all(|query| query.blocks.len() == blocks)
        );
        dispatch!(self, |s| for (index, band) in bands.chunks_exact(stride).enumerate() {
            let (fours, rest) = queries.as_chunks::<4>();
            for (four, queries) in fours.iter().enumerate() {
                add_band(s, band, queries, &mut scores[4 * four * rows + index * BAND..], rows);
            }
            for (query, tables) in (4 * fours.len()..).zip(rest) {
                add_band(
                    s,
                    band,
                    std::array::from_ref(tables),
                    &mut scores[query * rows + index * BAND..],
                    rows,
                );
            }
        })
    }
}

/// Scores one band for `Q` queries, which share the work of splitting its bytes.
#[inline(always)]
fn add_band<S: Simd, const Q: usize>(
    s: S,
    band: &[u8],
    queries: &[Tables; Q],
    scores: &mut [f32],
    stride: usize,
) {
    const MOST_VECTORS: usize = 4;
    const PREFETCH: usize = 2048;
    let (vectors, vector_bytes) = (BAND / 4 / S::LANES, 4 * S::LANES);
    let (scales, lines) = band.split_at(SCALE_BYTES);
    let (nibbles, bytes, halves) =
        (s.splat_word(0x0f0f_0f0f), s.splat_word(0x00ff_00ff), s.splat_word(0xffff));
    let blocks = lines.as_chunks::<BLOCK_BYTES>().0;
    let tables = queries.each_ref().map(|query| &query.blocks[..blocks.len()]);

    // The sums of each word's even bytes and of its odd bytes, in 16 bits each.
    let mut sums = [[[s.splat_word(0); 2]; MOST_VECTORS]; Q];
    for (block, lines) in blocks.iter().enumerate() {
        let mut entries = [[s.splat_word(0); MOST_VECTORS]; Q];
        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            let (line, mut indices) = (lines[quad / 2 * BAND..].as_ptr(), [nibbles; MOST_VECTORS]);
            if quad.is_multiple_of(2) {
                s.prefetch(line.wrapping_add(PREFETCH));
            }
            for v in 0..vectors {
                // SAFETY: a line is `vectors` vectors long.
                let signs = unsafe { s.load_words(line.add(v * vector_bytes)) };
                indices[v] = s.and(s.shift_right(signs, 4 * (quad as u32 % 2)), nibbles);
            }
            for q in 0..Q {
                let four = &tables[q][block].as_chunks().0[quad / 4];
                for v in 0..vectors {
                    entries[q][v] = s.add_entries(entries[q][v], four, quad % 4, indices[v]);
                }
            }
        });
        for q in 0..Q {
            for v in 0..vectors {
                let [even, odd] = &mut sums[q][v];
                *even = s.add_words(*even, s.and(entries[q][v], bytes));
                *odd = s.add_words(*odd, s.and(s.shift_right(entries[q][v], 8), bytes));
            }
        }
    }
    for (q, query) in queries.iter().enumerate() {
        let scores = &mut scores[q * stride..][..BAND];
        for v in 0..vectors {
            for byte in 0..4 {
                let sum =
                    s.and(s.shift_right(sums[q][v][byte % 2], 16 * (byte as u32 / 2)), halves);
                let dot = s.mul_add(s.to_float(sum), s.splat(query.step), s.splat(query.offset));
                let row = 16 * byte + v * S::LANES;
                // SAFETY: the vector from `row` on lies within the band's 64 scales.
                let scale = unsafe { s.load(scales.as_ptr().cast::<f32>().add(row)) };
                let score = s.mul_add(dot, scale, s.read(&scores[row..]));
                s.write(&mut scores[row..], score);
            }
        }
    }
}
