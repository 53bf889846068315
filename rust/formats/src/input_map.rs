//! Linear maps that activations pass through before they meet a matrix's codes.
//!
//! Such a matrix is `codes × map`. Kernels see only the codes, as an ordinary matrix that may be
//! a little wider.

use crate::QTEA_GROUP;

/// Columns that one Hadamard transform mixes.
pub const HADAMARD_COLS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum InputMap {
    /// Reorders and scales the inputs, pads them with zeros, and applies a Hadamard transform to
    /// each [`HADAMARD_COLS`] of them. Then come the first `widths[0]` results again at a third, and
    /// the first `widths[1]` at a ninth: the inputs of those columns' second and third trits.
    Mixed { order: Vec<u16>, scales: Vec<f32>, widths: Vec<usize> },
    /// The inputs times `scales`; the sum of each group of them; and each salient one, divided by
    /// its residuals' scale.
    Qtea { scales: Vec<f32>, salient: Vec<(usize, f32)> },
    /// The inputs times `scales`, then a Hadamard transform of each `block` of them. The block is a
    /// power of two that divides their number.
    Rotated { scales: Vec<f32>, block: usize },
}

impl InputMap {
    /// How many inputs it takes.
    pub fn cols(&self) -> usize {
        let (Self::Mixed { scales, .. } | Self::Qtea { scales, .. } | Self::Rotated { scales, .. }) =
            self;
        scales.len()
    }

    /// How many of its results meet codes.
    pub fn coded_cols(&self) -> usize {
        match self {
            Self::Mixed { widths, .. } => {
                self.cols().next_multiple_of(HADAMARD_COLS) + widths.iter().sum::<usize>()
            }
            Self::Qtea { .. } | Self::Rotated { .. } => self.cols(),
        }
    }

    /// How many more follow those, and stay floats.
    pub fn float_cols(&self) -> usize {
        match self {
            Self::Mixed { .. } | Self::Rotated { .. } => 0,
            Self::Qtea { salient, .. } => self.cols().div_ceil(QTEA_GROUP) + salient.len(),
        }
    }

    pub fn width(&self) -> usize {
        self.coded_cols() + self.float_cols()
    }

    /// Writes the [`Self::width`] results for `x`.
    pub fn apply(&self, x: &[f32], out: &mut [f32]) {
        assert!(x.len() == self.cols() && out.len() == self.width());
        match self {
            Self::Mixed { order, scales, widths } => {
                let (mixed, mut rest) = out.split_at_mut(x.len().next_multiple_of(HADAMARD_COLS));
                for ((out, &from), scale) in mixed.iter_mut().zip(order).zip(scales) {
                    *out = x[usize::from(from)] * scale;
                }
                mixed[x.len()..].fill(0.0);
                mixed.as_chunks_mut::<HADAMARD_COLS>().0.iter_mut().for_each(hadamard);
                for (&width, factor) in widths.iter().zip(TRIT_FACTORS) {
                    let trits = rest.split_off_mut(..width).expect("the width was checked");
                    trits.iter_mut().zip(&*mixed).for_each(|(out, x)| *out = x * factor);
                }
            }
            Self::Qtea { scales, salient } => {
                let (scaled, rest) = out.split_at_mut(x.len());
                let (sums, picked) = rest.split_at_mut(rest.len() - salient.len());
                for ((out, x), scale) in scaled.iter_mut().zip(x).zip(scales) {
                    *out = x * scale;
                }
                sums.iter_mut().zip(x.chunks(QTEA_GROUP)).for_each(|(out, x)| *out = sum(x));
                picked
                    .iter_mut()
                    .zip(salient)
                    .for_each(|(out, &(col, scale))| *out = x[col] / scale);
            }
            Self::Rotated { scales, block } => {
                for ((out, x), scale) in out.iter_mut().zip(x).zip(scales) {
                    *out = x * scale;
                }
                hadamard_blocks(out, *block);
            }
        }
    }

    /// The transpose of [`Self::apply`]: turns a row of weights on the results, which it uses up,
    /// into weights on the inputs.
    pub fn pull_back(&self, weights: &mut [f32], out: &mut [f32]) {
        assert!(weights.len() == self.width() && out.len() == self.cols());
        match self {
            Self::Mixed { order, scales, widths } => {
                let (mixed, mut rest) =
                    weights.split_at_mut(out.len().next_multiple_of(HADAMARD_COLS));
                for (&width, factor) in widths.iter().zip(TRIT_FACTORS) {
                    let trits = rest.split_off_mut(..width).expect("the width was checked");
                    mixed.iter_mut().zip(trits).for_each(|(sum, weight)| *sum += *weight * factor);
                }
                mixed.as_chunks_mut::<HADAMARD_COLS>().0.iter_mut().for_each(hadamard);
                out.fill(0.0);
                for ((weight, &from), scale) in mixed.iter().zip(order).zip(scales) {
                    out[usize::from(from)] += weight * scale;
                }
            }
            Self::Qtea { scales, salient } => {
                let (scaled, rest) = weights.split_at(out.len());
                let (offsets, residuals) = rest.split_at(rest.len() - salient.len());
                for (col, out) in out.iter_mut().enumerate() {
                    *out = scaled[col] * scales[col] + offsets[col / QTEA_GROUP];
                }
                for (residual, &(col, scale)) in residuals.iter().zip(salient) {
                    out[col] += residual / scale;
                }
            }
            Self::Rotated { scales, block } => {
                hadamard_blocks(weights, *block);
                for ((out, weight), scale) in out.iter_mut().zip(weights).zip(scales) {
                    *out = *weight * scale;
                }
            }
        }
    }
}

/// What a column's second and third trits are worth.
pub const TRIT_FACTORS: [f32; 2] = [1.0 / 3.0, 1.0 / 9.0];

/// Multiplies by Sylvester's matrix of ones and minus ones. Every stage has the same shape, which
/// vectorises well.
pub fn hadamard<const N: usize>(x: &mut [f32; N]) {
    for _ in 0..N.ilog2() {
        let before = *x;
        let (first, second) = before.split_at(N / 2);
        for ((pair, a), b) in x.as_chunks_mut().0.iter_mut().zip(first).zip(second) {
            *pair = [a + b, a - b];
        }
    }
}

/// [`hadamard`] on each `block` of values, for a size that is not a constant.
fn hadamard_blocks(x: &mut [f32], block: usize) {
    let mut done = 1;
    if block >= HADAMARD_COLS {
        for chunk in x.as_chunks_mut::<HADAMARD_COLS>().0 {
            hadamard(chunk);
        }
        done = HADAMARD_COLS;
    }
    while done < block {
        for pair in x.chunks_exact_mut(2 * done) {
            let (first, second) = pair.split_at_mut(done);
            for (a, b) in first.iter_mut().zip(second) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
        done *= 2;
    }
}

/// In eight lanes, for the vectoriser.
fn sum(x: &[f32]) -> f32 {
    let (whole, rest) = x.as_chunks::<8>();
    let lanes = whole.iter().fold([0.0; 8], |sums, x| std::array::from_fn(|i| sums[i] + x[i]));
    lanes.iter().chain(rest).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wave(len: usize, pitch: f32) -> Vec<f32> {
        (0..len).map(|i| (i as f32 * pitch).sin() + 1.5).collect()
    }

    #[test]
    fn the_transform_is_sylvesters() {
        for block in [8, HADAMARD_COLS, 512] {
            for row in 0..block {
                let mut x: Vec<_> = (0..2 * block).map(|i| f32::from(i % block == row)).collect();
                hadamard_blocks(&mut x, block);
                let entry = |i: usize| 1.0 - 2.0 * ((i & row).count_ones() % 2) as f32;
                assert_eq!(x, Vec::from_iter((0..2 * block).map(entry)));
            }
        }
    }

    #[test]
    fn weights_that_are_pulled_back_give_the_same_product() {
        let (order, scales) = ((0..150).map(|i| i * 7 % 150).collect(), wave(150, 0.3));
        for map in [
            InputMap::Mixed { order, scales: scales.clone(), widths: vec![128, 64] },
            InputMap::Rotated { scales: scales.clone(), block: 2 },
            InputMap::Qtea { scales, salient: vec![(3, 2.0), (149, 0.5)] },
        ] {
            let (x, mut weights) = (wave(150, 1.1), wave(map.width(), 0.7));
            let (mut mapped, mut pulled) = (vec![0.0; map.width()], vec![0.0; 150]);
            let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
            map.apply(&x, &mut mapped);
            let expected = dot(&weights, &mapped);
            map.pull_back(&mut weights, &mut pulled);
            assert!((dot(&pulled, &x) / expected - 1.0).abs() < 1e-5, "{map:?}");
        }
    }
}
