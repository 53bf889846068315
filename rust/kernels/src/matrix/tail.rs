//! QTEA's offsets and residuals: float columns that follow a ternary panel.
//!
//! ```text
//! tail = a vector of f32 for each offset, then a vector of E4M3 bytes for each residual
//! ```
//!
//! A file keeps one residual in every four rows. Here the other three are zeros, so that each lane
//! goes on summing its own row.

use citric_formats::CodedRow;

use super::scales::Lane;
use super::strip::{STRIP, Strip};
use crate::Inputs;
use crate::simd::Simd;

#[derive(Clone, Copy, Debug)]
pub struct Tail {
    offsets: usize,
    residuals: usize,
}

impl Tail {
    pub fn new([offsets, residuals]: [usize; 2]) -> Self {
        Self { offsets, residuals }
    }

    pub fn cols(self) -> usize {
        self.offsets + self.residuals
    }

    pub fn bytes(self, lanes: usize) -> usize {
        (self.offsets + self.residuals.div_ceil(4)) * 4 * lanes
    }

    pub fn pack(self, row: &CodedRow, mut to: Lane<impl Simd>) {
        for (index, offset) in row.offsets.iter().enumerate() {
            to.put(index, offset.to_ne_bytes());
        }
        for (index, &residual) in row.residuals.iter().enumerate() {
            to.put(4 * self.offsets + index, [residual]);
        }
    }

    /// Adds a strip's products to `sums`. Its tails begin `stride` bytes apart in `tails`.
    #[inline(always)]
    pub fn add<S: Simd>(
        self,
        s: S,
        tails: &[u8],
        stride: usize,
        inputs: Inputs,
        sums: &mut [Strip],
    ) {
        for panel in (0..STRIP / S::LANES).step_by(2) {
            let pair = [0, 1].map(|v| &tails[(panel + v) * stride..][..self.bytes(S::LANES)]);
            let mut rows = inputs.words.chunks_exact(inputs.row_words());
            let mut next = || rows.next().map_or(&[][..], |row| &row[row.len() - self.cols()..]);
            let (tiles, rest) = sums.as_chunks_mut::<4>();
            for sums in tiles {
                self.add_tile(s, pair, [next(), next(), next(), next()], sums, panel * S::LANES);
            }
            for sums in rest {
                self.add_tile(s, pair, [next()], std::array::from_mut(sums), panel * S::LANES);
            }
        }
    }

    #[inline(always)]
    fn add_tile<S: Simd, const T: usize>(
        self,
        s: S,
        pair: [&[u8]; 2],
        inputs: [&[f32]; T],
        sums: &mut [Strip; T],
        row: usize,
    ) {
        let mut tile = [[s.splat(0.0); 2]; T];
        for t in 0..T {
            tile[t] = [s.read(&sums[t][row..]), s.read(&sums[t][row + S::LANES..])];
        }
        for col in 0..self.cols() {
            let mut weights = [s.splat(0.0); 2];
            for v in 0..2 {
                let tail = pair[v].as_ptr();
                // SAFETY: `add` cut each tail to its full length, and these are vectors of `pack`.
                weights[v] = unsafe {
                    match col < self.offsets {
                        true => s.load(tail.add(4 * col * S::LANES).cast()),
                        false => s.load_e4m3(tail.add((3 * self.offsets + col) * S::LANES)),
                    }
                };
            }
            for t in 0..T {
                for v in 0..2 {
                    tile[t][v] = s.mul_add(weights[v], s.splat(inputs[t][col]), tile[t][v]);
                }
            }
        }
        for t in 0..T {
            s.write(&mut sums[t][row..], tile[t][0]);
            s.write(&mut sums[t][row + S::LANES..], tile[t][1]);
        }
    }
}
