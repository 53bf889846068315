//! RoPE's inverse frequencies, rounded to `f32` at the steps where `transformers` rounds them.

use std::f32::consts::TAU;

pub fn plain(theta: f32, head_dim: usize) -> Vec<f32> {
    let frequency = |pair: usize| {
        let exponent = (2 * pair) as f32 / head_dim as f32;
        1.0 / f64::from(theta).powf(exponent.into()) as f32
    };
    (0..head_dim / 2).map(frequency).collect()
}

/// Stretches positions by `factor`.
pub fn linear_scaling(frequencies: &mut [f32], factor: f32) {
    frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
}

/// Llama 3's scaling. It goes by how many rotations a pair makes in the original context.
pub struct Llama3Scaling {
    pub factor: f32,
    /// A pair that makes fewer rotations is slowed by `factor`.
    pub low: f32,
    /// A pair that makes more is left alone. Those between are blended.
    pub high: f32,
    pub original_context: f32,
}

pub fn llama3_scaling(frequencies: &mut [f32], scaling: Llama3Scaling) {
    let Llama3Scaling { factor, low, high, original_context } = scaling;
    for frequency in frequencies {
        let rotations = original_context / (TAU / *frequency);
        let kept = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
        *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
    }
}

/// The index of `table` in `tables`, to which it is added if it is new.
pub fn intern(tables: &mut Vec<Vec<f32>>, table: Vec<f32>) -> usize {
    tables.iter().position(|known| *known == table).unwrap_or_else(|| {
        tables.push(table);
        tables.len() - 1
    })
}
