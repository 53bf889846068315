//! The sketch as it is cached, in this machine's byte order.
//!
//! ```text
//! records   [vocab]    each row's coefficients, variances and four-bit codes
//! signs     bands      each row's signs, and their scale
//! basis     f32        mean, balance, directions, spreads
//! cost      f32        what the sketch cost on states that it was not fitted to
//! ```

use citric_kernels::signs::{self, BAND};

use super::basis::{Basis, DIRECTIONS};
use super::record::record_bytes;

/// It must change whenever the format does, or the way that a sketch is built.
pub const RECIPE: &str = "4";

/// The sizes of a stored sketch's parts.
#[derive(Clone, Copy)]
pub struct Stored {
    pub vocab: usize,
    pub width: usize,
}

impl Stored {
    pub fn record_bytes(self) -> usize {
        self.vocab * record_bytes(self.width)
    }

    pub fn sign_bytes(self) -> usize {
        self.vocab.div_ceil(BAND) * signs::band_bytes(self.width)
    }

    /// Zeroed records and signs, and then the basis.
    pub fn blank(self, basis: &Basis) -> Vec<u8> {
        let parts = [&basis.mean, &basis.balance, &basis.directions, &basis.spreads];
        let floats = parts.map(Vec::as_slice).concat();
        let (start, basis) =
            (self.record_bytes() + self.sign_bytes(), bytemuck::cast_slice(&floats));
        let mut bytes = vec![0; start + basis.len() + size_of::<f32>()];
        bytes[start..][..basis.len()].copy_from_slice(basis);
        bytes
    }

    pub fn signs(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.record_bytes()..][..self.sign_bytes()]
    }

    pub fn basis(self, bytes: &[u8]) -> Basis {
        let words = bytes[self.record_bytes() + self.sign_bytes()..].as_chunks().0;
        let mut floats = words.iter().copied().map(f32::from_ne_bytes);
        let lengths = [self.width, self.width, DIRECTIONS * self.width, DIRECTIONS];
        Basis::new(lengths.map(|len| floats.by_ref().take(len).collect()))
    }

    pub fn checked_cost(bytes: &[u8]) -> f32 {
        f32::from_ne_bytes(*bytes.last_chunk().expect("the cost comes last"))
    }

    pub fn set_checked_cost(bytes: &mut [u8], cost: f32) {
        *bytes.last_chunk_mut().expect("the cost comes last") = cost.to_ne_bytes();
    }
}
