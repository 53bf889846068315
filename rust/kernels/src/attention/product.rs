//! The small float product behind both halves of attention: queries by keys, weights by values.

use super::page::Element;
use crate::simd::Simd;

/// `sums[r][..width] += Σ factors[r][k] * cached[k][..width]` over `k` below `depth`, in order.
pub struct Product<'a, E> {
    pub rows: usize,
    pub depth: usize,
    /// A whole number of vectors.
    pub width: usize,
    pub factors: &'a [f32],
    pub factor_stride: usize,
    pub cached: &'a [E],
    pub sums: &'a mut [f32],
    pub sum_stride: usize,
    /// Whether to ignore what `sums` holds.
    pub overwrite: bool,
    /// What a later product will read in place of `cached`. It is prefetched along the way.
    pub upcoming: *const E,
}

impl<E: Element> Product<'_, E> {
    pub fn run<S: Simd>(self, s: S) {
        enable!(s, self.tiles(s))
    }

    #[inline(always)]
    fn tiles<S: Simd>(mut self, s: S) {
        assert!(
            self.width.is_multiple_of(S::LANES) && self.cached.len() >= self.depth * self.width
        );
        assert!(self.factors.len() >= (self.rows - 1) * self.factor_stride + self.depth);
        assert!(self.sums.len() >= (self.rows - 1) * self.sum_stride + self.width);
        let mut row = 0;
        // Each shape keeps at most twelve sums in registers, and enough to hide their latency.
        macro_rules! tiles {
            ($($rows:literal x [$($vectors:literal),*]),*) => {$(
                while self.rows - row >= $rows {
                    let mut col = 0;
                    $(col = self.across::<S, $rows, $vectors>(s, row, col);)*
                    self.across::<S, $rows, 1>(s, row, col);
                    row += $rows;
                }
            )*};
        }
        tiles!(6 x [2], 4 x [2], 3 x [4, 2], 2 x [4, 2], 1 x [4, 2]);
    }

    /// Does tiles of `R` rows and `V` vectors from `col` on, and returns where they end.
    #[inline(always)]
    fn across<S: Simd, const R: usize, const V: usize>(
        &mut self,
        s: S,
        row: usize,
        mut col: usize,
    ) -> usize {
        let Self { depth, width, factor_stride, sum_stride, .. } = *self;
        while col + V * S::LANES <= width {
            // SAFETY: `run` checked the three slices for all rows, the depth and the width.
            unsafe {
                let factors = self.factors.as_ptr().add(row * factor_stride);
                let sums = self.sums.as_mut_ptr().add(row * sum_stride + col);
                let mut tile = [[s.splat(0.0); V]; R];
                if !self.overwrite {
                    for r in 0..R {
                        for v in 0..V {
                            tile[r][v] = s.load(sums.add(r * sum_stride + v * S::LANES));
                        }
                    }
                }
                for k in 0..depth {
                    // The first rows wait on memory. The others find the page in the cache.
                    for line in
                        0..if row == 0 { (V * S::LANES * size_of::<E>()).div_ceil(64) } else { 0 }
                    {
                        let ahead = self.upcoming.wrapping_add(k * width + col).cast::<u8>();
                        s.prefetch_weights(ahead.wrapping_add(64 * line));
                    }
                    // Only the shorter side of the tile is held in registers.
                    let line = self.cached.as_ptr().add(k * width + col);
                    let (mut factor, mut cached) = ([s.splat(0.0); R], [s.splat(0.0); V]);
                    unroll!(step in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11] if < R * V, {
                        let (r, v) = if R > V { (step / V, step % V) } else { (step % R, step / R) };
                        if v == 0 {
                            factor[r] = s.splat(*factors.add(r * factor_stride + k));
                        }
                        if r == 0 {
                            cached[v] = E::load(s, line.add(v * S::LANES));
                        }
                        tile[r][v] = s.mul_add(factor[r], cached[v], tile[r][v]);
                    });
                }
                for r in 0..R {
                    for v in 0..V {
                        s.store(sums.add(r * sum_stride + v * S::LANES), tile[r][v]);
                    }
                }
            }
            col += V * S::LANES;
        }
        col
    }
}
