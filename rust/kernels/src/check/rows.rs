//! References for the work on single rows.

use std::f64::consts::FRAC_2_PI;

use citric_formats::InputMap;
use fastrand::Rng;

use super::case::{Case, Outcome, uniform};
use crate::{Activation, Isa};

fn row(case: Case, rng: &mut Rng) -> (Vec<f32>, Vec<f64>) {
    let x = uniform(rng, case.cols, if case.extreme { 3000.0 } else { 6.0 });
    let wide = x.iter().map(|&x| f64::from(x)).collect();
    (x, wide)
}

pub fn norm(isa: Isa, case: Case, rng: &mut Rng) -> Outcome {
    let ((mut got, x), weight) = (row(case, rng), uniform(rng, case.cols, 2.0));
    isa.rms_norm(&mut got, Some(&weight), 0.01);
    let rms = (x.iter().map(|x| x * x).sum::<f64>() / x.len() as f64 + 0.01).sqrt();
    Outcome { got, expected: x.iter().zip(weight).map(|(x, w)| f64::from(w) * x / rms).collect() }
}

pub fn rope(isa: Isa, case: Case, rng: &mut Rng) -> Outcome {
    let half = case.cols.div_ceil(2);
    let ((mut got, x), angles) =
        (row(Case { cols: 2 * half, ..case }, rng), uniform(rng, half, 100.0));
    let cos_sin: Vec<f32> =
        angles.iter().map(|a| a.cos()).chain(angles.iter().map(|a| a.sin())).collect();
    isa.rope(&mut got, &cos_sin);
    let turned = |i: usize| {
        let (sin, cos) = f64::from(angles[i % half]).sin_cos();
        x[i] * cos + sin * if i < half { -x[i + half] } else { x[i - half] }
    };
    Outcome { got, expected: (0..2 * half).map(turned).collect() }
}

pub fn rotation(isa: Isa, case: Case, rng: &mut Rng) -> Outcome {
    let block = 1 << case.cols.ilog2().min(9);
    let ((x, wide), scales) =
        (row(Case { cols: 2 * block, ..case }, rng), uniform(rng, 2 * block, 1.0));
    let result = |i: usize| {
        let term = |j: usize| {
            let sign =
                if (i & j & (block - 1)).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
            sign * wide[j] * f64::from(scales[j])
        };
        (i / block * block..).take(block).map(term).sum()
    };
    let (expected, mut got) = ((0..x.len()).map(result).collect(), vec![0.0; x.len()]);
    isa.map_inputs(&InputMap::Rotated { scales, block }, &x, &mut got);
    Outcome { got, expected }
}

pub fn gate(isa: Isa, activation: Activation, case: Case, rng: &mut Rng) -> Outcome {
    let ((mut got, x), up) = (row(case, rng), uniform(rng, case.cols, 2.0));
    isa.gate(activation, &mut got, &up);
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let gated = |x: f64, up: f64| match activation {
        Activation::Silu => x * sigmoid(x) * up,
        Activation::GeluTanh => {
            0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) * up
        }
        Activation::ReluSquared => x.max(0.0).powi(2) * up,
        Activation::Sigmoid => sigmoid(x) * up,
        Activation::Clamped { limit, slope, shift } => {
            let [limit, slope, shift] = [limit, slope, shift].map(f64::from);
            x.min(limit) * sigmoid(slope * x.min(limit)) * (up.clamp(-limit, limit) + shift)
        }
    };
    Outcome { got, expected: x.iter().zip(up).map(|(&x, up)| gated(x, up.into())).collect() }
}

pub fn convolution(isa: Isa, case: Case, rng: &mut Rng) -> Outcome {
    let taps: Vec<_> =
        (0..case.tokens % 5).map(|_| [row(case, rng).0, uniform(rng, case.cols, 1.0)]).collect();
    let mut got = vec![f32::NAN; case.cols];
    isa.convolve(&mut got, &mut taps.iter().map(|[x, w]| [&x[..], w]));
    let factors = uniform(rng, case.cols, 2.0);
    isa.silu(&mut got);
    isa.multiply(&mut got, &factors);
    let channel = |col: usize| {
        let sum: f64 = taps.iter().map(|[x, w]| f64::from(x[col]) * f64::from(w[col])).sum();
        sum / (1.0 + (-sum).exp()) * f64::from(factors[col])
    };
    Outcome { got, expected: (0..case.cols).map(channel).collect() }
}

pub fn soft_cap(isa: Isa, case: Case, rng: &mut Rng) -> Outcome {
    let (mut got, x) = row(case, rng);
    isa.soft_cap(&mut got, 5.0);
    Outcome { got, expected: x.iter().map(|x| 5.0 * (x / 5.0).tanh()).collect() }
}

/// Compares log-probabilities.
pub fn softmax(isa: Isa, case: Case, rng: &mut Rng) -> Outcome {
    let (logits, x) = row(case, rng);
    let max = x.iter().copied().fold(f64::MIN, f64::max);
    let (got, expected) =
        (isa.log_sum_exp(&logits), max + x.iter().map(|x| (x - max).exp()).sum::<f64>().ln());
    Outcome {
        got: logits.iter().map(|x| x - got).collect(),
        expected: x.iter().map(|x| x - expected).collect(),
    }
}
