//! Randomness that depends on the seed, the position and the token id, and on nothing else.

use std::f32::consts::LN_2;

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finaliser: a bijection in which every bit moves every other.
#[inline(always)]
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
        let uniform = ((self.bits(token) >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
        -(-(-uniform).ln_1p()).ln()
    }

    /// An upper bound on `gumbel`, with room for rounding, that needs no logarithm and no branch.
    /// `-ln(-ln(1 - u)) < -ln(u)`, and a float's bits, read as a number, are just below its log₂.
    #[inline(always)]
    pub fn ceiling(self, token: u32) -> f32 {
        const KEPT_BITS: u32 = 24;
        let kept = (self.bits(token) >> (64 - KEPT_BITS)) as i32 as f32;
        let log2 = kept.to_bits() as i32 as f32 / (1 << 23) as f32 - (127 + KEPT_BITS) as f32;
        1e-3 - LN_2 * log2
    }

    #[inline(always)]
    fn bits(self, token: u32) -> u64 {
        mix(self.0.wrapping_add(u64::from(token).wrapping_mul(GOLDEN_RATIO)))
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
}
