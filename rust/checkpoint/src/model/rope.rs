//! RoPE's inverse frequencies, rounded to `f32` at the steps where `transformers` rounds them.

use std::f32::consts::TAU;

pub fn plain(theta: f32, head_dim: usize) -> Vec<f32> {
    let frequency = |pair: usize| {
        let exponent = (2 * pair) as f32 / head_dim as f32;
        1.0 / f64::from(theta).powf(exponent.into()) as f32
    };
    (0..head_dim / 2).map(frequency).collect()
}

pub fn slow_down(frequencies: &mut [f32], factor: f32) {
    frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
}

/// Llama 3 slows the waves that make fewer than `low` turns in the original context, leaves those
/// that make more than `high`, and blends between.
pub fn llama3(frequencies: &mut [f32], factor: f32, low: f32, high: f32, original_context: f32) {
    for frequency in frequencies {
        let turns = original_context / (TAU / *frequency);
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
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
