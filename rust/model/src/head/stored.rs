//! The sketch as it is cached. The same bytes serve every instruction set.
//!
//! ```text
//! check         2 u32              trials, misses
//! directions    [32][hidden] f32   orthonormal: where hidden states are largest, or rows
//! spreads       [32] f32           the states' size along each direction
//! balance       [hidden] f32       what is left of a state is divided by this, and of a row multiplied
//! coefficients  [vocab] (f32, 32 u8)   each row along the directions, times the spreads, in 8 bits
//! signs         bands              what is left of each row, balanced and rotated
//! ```

use std::fmt;

use citric_formats::BLOCK;
use citric_kernels::Isa;
use citric_kernels::signs::{self, BAND};

use super::rotation::Rotation;

/// Names the cached file. It must change whenever the format or the recipe does.
pub const SKETCH_NAME: &str = "sketch3";

pub const DIRECTIONS: usize = BLOCK;
pub const COEFFICIENT_BYTES: usize = size_of::<f32>() + DIRECTIONS;

/// How a sketch did on states that it was not built from.
#[derive(Clone, Copy, Default)]
pub struct Check {
    pub trials: u32,
    /// How often the best token was not in a shortlist a quarter of the usual length.
    pub misses: u32,
}

impl Check {
    pub fn passed(self) -> bool {
        100 * self.misses <= self.trials
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verdict = if self.passed() { "passed" } else { "failed" };
        let (found, trials) = (self.trials - self.misses, self.trials);
        write!(
            f,
            "the sketch {verdict} its check, ranking the best token high in {found} of {trials} trials"
        )
    }
}

/// How a vector splits into a part that the sketch knows well and a rest that it knows by signs.
pub struct Basis {
    pub directions: Vec<f32>,
    pub spreads: Vec<f32>,
    pub balance: Vec<f32>,
    rotation: Rotation,
}

impl Basis {
    pub fn new(directions: Vec<f32>, spreads: Vec<f32>, balance: Vec<f32>) -> Self {
        Self { rotation: Rotation::new(balance.len()), directions, spreads, balance }
    }

    /// Takes the directions out of `x`, and returns how much there was of each.
    pub fn remove_directions(&self, isa: Isa, x: &mut [f32]) -> [f32; DIRECTIONS] {
        let mut amounts = [0.0; DIRECTIONS];
        for (amount, direction) in amounts.iter_mut().zip(self.directions.chunks_exact(x.len())) {
            *amount = isa.dot(x, direction);
            isa.add_scaled(x, -*amount, direction);
        }
        amounts
    }

    /// Leaves the rest of a head's row in `x`, and returns its coefficients.
    pub fn split_row(&self, isa: Isa, x: &mut Vec<f32>, spare: &mut Vec<f32>) -> [f32; DIRECTIONS] {
        self.split(isa, x, spare, |value, factor| value * factor)
    }

    /// As [`Self::split_row`], for a hidden state. The parts' dot products add up to the logit.
    pub fn split_state(
        &self,
        isa: Isa,
        x: &mut Vec<f32>,
        spare: &mut Vec<f32>,
    ) -> [f32; DIRECTIONS] {
        self.split(isa, x, spare, |value, factor| value / factor)
    }

    fn split(
        &self,
        isa: Isa,
        x: &mut Vec<f32>,
        spare: &mut Vec<f32>,
        scale: impl Fn(f32, f32) -> f32,
    ) -> [f32; DIRECTIONS] {
        let amounts = self.remove_directions(isa, x);
        x.iter_mut().zip(&self.balance).for_each(|(x, &factor)| *x = scale(*x, factor));
        self.rotation.apply(x, spare);
        std::array::from_fn(|i| scale(amounts[i], self.spreads[i]))
    }
}

/// The parts of a stored sketch.
pub struct Stored<'a> {
    pub check: Check,
    pub basis: Basis,
    pub coefficients: &'a [u8],
    pub signs: &'a [u8],
}

impl<'a> Stored<'a> {
    pub fn sign_bytes(vocab: usize, hidden: usize) -> usize {
        vocab.div_ceil(BAND) * signs::band_bytes(hidden)
    }

    /// Reads bytes that the cache has found whole.
    pub fn read(mut bytes: &'a [u8], vocab: usize, hidden: usize) -> Self {
        let mut take = |len: usize| bytes.split_off(..len).expect("the sketch is this model's");
        let mut words = |len: usize| take(4 * len).as_chunks().0.iter().copied();
        let mut count = || words(1).map(u32::from_le_bytes).sum();
        let check = Check { trials: count(), misses: count() };
        let mut floats = |len| words(len).map(f32::from_le_bytes).collect();
        let basis = Basis::new(floats(DIRECTIONS * hidden), floats(DIRECTIONS), floats(hidden));
        let coefficients = take(vocab * COEFFICIENT_BYTES);
        Self { check, basis, coefficients, signs: take(Self::sign_bytes(vocab, hidden)) }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let Basis { directions, spreads, balance, .. } = &self.basis;
        let mut bytes = [self.check.trials, self.check.misses].map(u32::to_le_bytes).concat();
        bytes.extend(directions.iter().chain(spreads).chain(balance).flat_map(|x| x.to_le_bytes()));
        [&bytes, self.coefficients, self.signs].concat()
    }
}
