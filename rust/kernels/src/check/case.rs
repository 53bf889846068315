//! The input of one trial of a kernel, and its result.

use fastrand::Rng;

/// The sizes and the data of a trial. Each kernel reads the sizes in its own way.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub rows: usize,
    pub cols: usize,
    pub tokens: usize,
    /// Whether to use the values most likely to overflow.
    pub extreme: bool,
    pub seed: u64,
}

/// What a kernel gave, and what it should have.
#[derive(Default)]
pub struct Outcome {
    pub got: Vec<f32>,
    pub expected: Vec<f64>,
}

impl Outcome {
    /// The relative L2 distance. NaN counts as infinitely far.
    pub fn error(&self) -> f32 {
        assert_eq!(self.got.len(), self.expected.len());
        let pairs = self.got.iter().zip(&self.expected);
        let distance: f64 = pairs.map(|(&got, expected)| (f64::from(got) - expected).powi(2)).sum();
        let size: f64 = self.expected.iter().map(|x| x * x).sum();
        // Fewer than a few dozen results can all be near zero by chance.
        let floor = if self.got.len() < 32 { 1.0 } else { 1e-30 };
        let error = (distance / size.max(floor)).sqrt() as f32;
        if error.is_nan() { f32::INFINITY } else { error }
    }
}

/// `len` random values between `-amplitude` and `amplitude`.
pub fn uniform(rng: &mut Rng, len: usize, amplitude: f32) -> Vec<f32> {
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * amplitude).collect()
}
