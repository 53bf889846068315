//! Scales a matrix's inputs and mixes them with a Hadamard transform, which its weights undo.
//!
//! No weight then sets the scale of its block alone, and the large inputs meet finer steps.

use citric_formats::{HADAMARD_COLS, hadamard};

use crate::moments::Moments;

type Chunk = [f32; HADAMARD_COLS];

pub struct Rotation {
    scales: Vec<Chunk>,
}

impl Rotation {
    /// `None` unless the columns make whole transforms. No square of `moments` is zero.
    pub fn new(moments: &Moments) -> Option<Self> {
        let mut sizes = Vec::from_iter((0..moments.cols()).map(|col| moments.get(col, col).sqrt()));
        let mean = sizes.iter().sum::<f32>() / sizes.len() as f32;
        // Inputs and weights each take half of the inputs' unevenness.
        sizes.iter_mut().for_each(|size| *size = (mean / *size / HADAMARD_COLS as f32).sqrt());
        let (scales, rest) = sizes.as_chunks();
        rest.is_empty().then(|| Self { scales: scales.into() })
    }

    /// What each input is multiplied by before the transform.
    pub fn scales(&self) -> &[f32] {
        self.scales.as_flattened()
    }

    /// Rotates the inputs that start at column `first`.
    pub fn of_inputs(&self, first: usize, inputs: &mut Chunk) {
        let scales = &self.scales[first / HADAMARD_COLS];
        inputs.iter_mut().zip(scales).for_each(|(input, scale)| *input *= scale);
        hadamard(inputs);
    }

    /// Changes whole rows of weights to give the same products from the rotated inputs.
    pub fn of_weights(&self, rows: &mut [f32]) {
        for (weights, scales) in rows.as_chunks_mut().0.iter_mut().zip(self.scales.iter().cycle()) {
            let pairs = weights.iter_mut().zip(scales);
            pairs.for_each(|(weight, scale)| *weight /= scale * HADAMARD_COLS as f32);
            hadamard::<HADAMARD_COLS>(weights);
        }
    }
}
