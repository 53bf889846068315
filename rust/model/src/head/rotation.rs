//! A fixed random rotation, which spreads a vector's size evenly over its coordinates.
//!
//! Signs tell most about a vector whose coordinates are alike in size.

use citric_formats::{BLOCK, hadamard};

/// Random signs, a Hadamard transform of each block, then the same across the blocks' edges.
pub struct Rotation {
    /// For each round, where each coordinate comes from, and its factor.
    rounds: [Vec<(u32, f32)>; 2],
}

impl Rotation {
    pub fn new(dims: usize) -> Self {
        let len = dims.next_multiple_of(BLOCK);
        // Stored sketches depend on these bits, so they come from no library.
        let factor = |seed: usize| {
            let mixed = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let sign = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 63;
            (1.0 - 2.0 * sign as f32) / (BLOCK as f32).sqrt()
        };
        let transposed = |i: usize| i % (len / BLOCK) * BLOCK + i / (len / BLOCK);
        let first = (0..len).map(|i| (i as u32, factor(i))).collect();
        let mut second = vec![(0, 0.0); len];
        (0..len).for_each(|i| second[transposed(i)] = (i as u32, factor(len + i)));
        Self { rounds: [first, second] }
    }

    /// Rotates `x`, and pads it to whole blocks.
    pub fn apply(&self, x: &mut Vec<f32>, spare: &mut Vec<f32>) {
        x.resize(self.rounds[0].len(), 0.0);
        for round in &self.rounds {
            spare.clear();
            spare.extend(round.iter().map(|&(from, factor)| x[from as usize] * factor));
            spare.as_chunks_mut::<BLOCK>().0.iter_mut().for_each(hadamard);
            std::mem::swap(x, spare);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_angles_and_spreads_a_spike() {
        let (rotation, spare) = (Rotation::new(1000), &mut Vec::new());
        let (mut spike, mut ramp) =
            (vec![0.0; 1000], (0..1000).map(|i| i as f32 / 1000.0).collect());
        spike[500] = 1.0;
        rotation.apply(&mut spike, spare);
        rotation.apply(&mut ramp, spare);
        let dot: f32 = spike.iter().zip(&ramp).map(|(a, b)| a * b).sum();
        assert!((dot - 0.5).abs() < 1e-5);
        assert!(spike.iter().all(|x| x.abs() < 0.1));
    }
}
