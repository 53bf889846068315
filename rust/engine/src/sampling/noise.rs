//! Randomness that depends on the seed, the position and the token id, and on nothing else.

use std::f32::consts::LN_2;

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finaliser: a bijection in which every bit moves every other.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The noise for one position of one request.
#[derive(Clone, Copy)]
pub(crate) struct Noise(u64);

impl Noise {
    pub fn new(seed: u64, position: usize) -> Self {
        Self(mix(mix(seed.wrapping_add(GOLDEN_RATIO)) ^ position as u64))
    }

    /// A standard Gumbel variate.
    pub fn gumbel(self, token: u32) -> f64 {
        let low = mix(self.0.wrapping_add(u64::from(token).wrapping_mul(GOLDEN_RATIO))) >> 44;
        let uniform =
            ((u64::from(self.high_bits(token)) << 20 | low) as f64 + 0.5) / (1u64 << 52) as f64;
        -(-(-uniform).ln_1p()).ln()
    }

    /// An upper bound on `gumbel`, with room for rounding, that needs no logarithm and no branch.
    /// `-ln(-ln(1 - u)) < -ln(u)`, and a float's bits, read as a number, are just below its log₂.
    #[inline(always)]
    pub fn ceiling(self, token: u32) -> f32 {
        const KEPT_BITS: u32 = 24;
        let kept = (self.high_bits(token) >> (32 - KEPT_BITS)) as i32 as f32;
        let log2 = kept.to_bits() as i32 as f32 / (1 << 23) as f32 - (127 + KEPT_BITS) as f32;
        1e-3 - LN_2 * log2
    }

    /// The first bits of `u`. Every token needs them at every position, so they come from 32-bit
    /// multiplications, which vectorise. The constants are those of Wellons's `lowbias32`.
    #[inline(always)]
    fn high_bits(self, token: u32) -> u32 {
        let x = token.wrapping_mul((GOLDEN_RATIO >> 32) as u32).wrapping_add(self.0 as u32);
        let x = (x ^ x >> 16).wrapping_mul(0x7feb_352d) ^ (self.0 >> 32) as u32;
        let x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
        x ^ x >> 16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ceiling_bounds_the_noise() {
        let noise = Noise::new(0, 0);
        assert!((0..200_000).all(|token| noise.gumbel(token) <= noise.ceiling(token).into()));
    }

    /// The best of `n` independent Gumbel variates is one again, moved by `ln n`, at any place.
    #[test]
    fn a_large_vocabulary_races_like_independent_draws() {
        const TOKENS: u32 = 4096;
        const RACES: usize = 2000;
        let (mut moments, mut places) = ([0.0; 2], [0.0; 16]);
        for position in 0..RACES {
            let noise = Noise::new(5, position);
            let scores = (0..TOKENS).map(|token| (noise.gumbel(token), token));
            let (best, token) = scores.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
            let excess = best - f64::from(TOKENS).ln() - 0.5772;
            moments = [moments[0] + excess, moments[1] + excess * excess];
            places[(token % 4 + token / (TOKENS / 4) * 4) as usize] += 1.0;
        }
        let [mean, variance] = moments.map(|sum| sum / RACES as f64);
        assert!(mean.abs() < 0.1 && (variance - 1.645).abs() < 0.25, "{mean} {variance}");
        let due = RACES as f64 / 16.0;
        assert!(places.iter().map(|seen| (seen - due).powi(2) / due).sum::<f64>() < 40.0);
    }
}
