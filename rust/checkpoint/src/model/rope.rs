//! RoPE's inverse frequencies, rounded to `f32` at the steps where `transformers` rounds them.

use std::f32::consts::TAU;

use serde::Serialize;

/// How a layer turns its queries and keys.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rope {
    /// One for each pair, with all scaling applied. A head's later dimensions stay as they are.
    pub frequencies: Vec<f32>,
    /// Multiplies the dimensions that are turned.
    pub magnitude: f32,
    /// The positions that its scaling was made to reach, or 0.
    pub context: usize,
    /// LongRoPE's other frequencies, and the longest context that they serve.
    pub short: Option<(Vec<f32>, usize)>,
}

impl From<Vec<f32>> for Rope {
    fn from(frequencies: Vec<f32>) -> Self {
        Self { frequencies, magnitude: 1.0, context: 0, short: None }
    }
}

impl Rope {
    /// `transformers` switches by a sequence's length so far. Only a switch by the context, as in
    /// llama.cpp, keeps the cached keys valid.
    pub(super) fn within(&self, context: usize) -> Self {
        match &self.short {
            Some((short, most)) if context <= *most => {
                Self { frequencies: short.clone(), ..self.clone() }
            }
            _ => self.clone(),
        }
    }

    /// LongRoPE: each pair has one divisor for contexts up to `original_context`, and another beyond.
    pub(crate) fn long(self, short: &[f32], long: &[f32], original_context: usize) -> Self {
        let short = Some((divided(&self.frequencies, short), original_context));
        Self { frequencies: divided(&self.frequencies, long), short, ..self }
    }
}

pub fn divided(frequencies: &[f32], divisors: &[f32]) -> Vec<f32> {
    frequencies.iter().zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect()
}

pub fn plain(theta: f32, dims: usize) -> Vec<f32> {
    let frequency = |pair: usize| {
        let exponent = (2 * pair) as f32 / dims as f32;
        1.0 / f64::from(theta).powf(exponent.into()) as f32
    };
    (0..dims / 2).map(frequency).collect()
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

/// YaRN. Like Llama 3's scaling it goes by rotations, but it blends by the index of the pair.
pub struct Yarn {
    pub factor: f32,
    pub original_context: usize,
    /// A pair that makes more rotations than `fast` is left alone, and one below `slow` is slowed.
    pub fast: Option<f32>,
    pub slow: Option<f32>,
    /// Whether the blend starts and ends at whole pairs.
    pub truncate: bool,
    pub magnitude: Option<f32>,
    /// If `magnitude` is not given, it is the ratio of two that grow at these rates.
    pub rates: Option<[f32; 2]>,
}

impl Yarn {
    pub fn rope(self, theta: f32, dims: usize) -> Rope {
        let pair_making = |rotations: f32| {
            let period =
                self.original_context as f64 / f64::from(rotations) / std::f64::consts::TAU;
            dims as f64 * period.ln() / (2.0 * f64::from(theta).ln())
        };
        let (mut low, mut high) =
            (pair_making(self.fast.unwrap_or(32.0)), pair_making(self.slow.unwrap_or(1.0)));
        if self.truncate {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(dims as f64 - 1.0));
        let span = if high == low { 0.001 } else { high - low };

        let mut frequencies = plain(theta, dims);
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - low) / span).clamp(0.0, 1.0) as f32;
            *frequency = *frequency / self.factor * slowed + *frequency * (1.0 - slowed);
        }
        let grown = |rate: f32| 1.0 + 0.1 * rate * self.factor.max(1.0).ln();
        let [above, below] = self.rates.unwrap_or([1.0, 0.0]);
        Rope {
            frequencies,
            magnitude: self.magnitude.unwrap_or(grown(above) / grown(below)),
            context: (self.original_context as f32 * self.factor).min(2e9) as usize,
            short: None,
        }
    }
}

/// The index of `table` in `tables`, to which it is added if it is new.
pub fn intern(tables: &mut Vec<Rope>, table: Rope) -> usize {
    tables.iter().position(|known| *known == table).unwrap_or_else(|| {
        tables.push(table);
        tables.len() - 1
    })
}
