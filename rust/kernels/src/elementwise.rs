//! Norms, RoPE, activations, softmax and the other work on single rows.

use std::f32::consts::{FRAC_2_PI, LOG2_E};

use crate::Isa;
use crate::simd::{Simd, lanes};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    GeluTanh,
    ReluSquared,
    Sigmoid,
    /// `g * sigmoid(slope * g)` with `g = min(gate, limit)`. It also clamps `up`, and adds `shift`.
    Clamped {
        limit: f32,
        slope: f32,
        shift: f32,
    },
}

/// Replaces each vector `$x` of `$values` by `$result`, with each `$y` from the same place in its `$other`.
macro_rules! update {
    ($s:ident, $x:ident in $values:expr $(, $y:ident in $other:expr)* => $result:expr) => {{
        let values: &mut [f32] = $values;
        let lanes = $crate::simd::lanes($s);
        let whole = values.len() - values.len() % lanes;
        $(let $y = &$other[..values.len()];)*
        for at in (0..whole).step_by(lanes) {
            let $x = $s.read(&values[at..at + lanes]);
            $(let $y = $s.read(&$y[at..at + lanes]);)*
            $s.write(&mut values[at..at + lanes], $result);
        }
        if whole < values.len() {
            let $x = $s.read(&values[whole..]);
            $(let $y = $s.read(&$y[whole..]);)*
            $s.write(&mut values[whole..], $result);
        }
    }};
}
pub(crate) use update;

impl Isa {
    /// `x = weight * x / sqrt(mean(x²) + eps)`
    pub fn rms_norm(self, x: &mut [f32], weight: Option<&[f32]>, eps: f32) {
        dispatch!(self, |s| {
            let scale = s.splat(1.0 / (dot(s, x, x) / x.len() as f32 + eps).sqrt());
            match weight {
                Some(weight) => update!(s, x in x, w in weight => s.mul(w, s.mul(x, scale))),
                None => update!(s, x in x => s.mul(x, scale)),
            }
        })
    }

    /// Rotates each pair `(i, i + len / 2)`. `cos_sin` has the angles' cosines, then their sines.
    pub fn rope(self, head: &mut [f32], cos_sin: &[f32]) {
        assert_eq!(head.len(), cos_sin.len());
        let (cos, sin) = cos_sin.split_at(cos_sin.len() / 2);
        let (first, second) = head.split_at_mut(cos.len());
        dispatch!(self, |s| for at in (0..cos.len()).step_by(lanes(s)) {
            let (x, y) = (s.read(&first[at..]), s.read(&second[at..]));
            let (cos, sin) = (s.read(&cos[at..]), s.read(&sin[at..]));
            s.write(&mut first[at..], s.sub(s.mul(x, cos), s.mul(y, sin)));
            s.write(&mut second[at..], s.add(s.mul(y, cos), s.mul(x, sin)));
        })
    }

    /// `gate = activation(gate) * up`
    pub fn gate(self, activation: Activation, gate: &mut [f32], up: &[f32]) {
        dispatch!(self, |s| match activation {
            Activation::Silu =>
                update!(s, x in gate, up in up => s.mul(times_sigmoid(s, x, x), up)),
            Activation::GeluTanh => update!(s, x in gate, up in up => {
                // (1 + tanh(z)) / 2 is sigmoid(2 z).
                let factor = 2.0 * FRAC_2_PI.sqrt();
                let cubic = s.mul_add(s.mul(x, x), s.splat(0.044715 * factor), s.splat(factor));
                s.mul(times_sigmoid(s, x, s.mul(x, cubic)), up)
            }),
            Activation::ReluSquared => update!(s, x in gate, up in up => {
                let positive = s.max(s.splat(0.0), x);
                s.mul(s.mul(positive, positive), up)
            }),
            Activation::Sigmoid => update!(s, x in gate, up in up => times_sigmoid(s, up, x)),
            Activation::Clamped { limit, slope, shift } => update!(s, x in gate, up in up => {
                let x = s.min(s.splat(limit), x);
                let up = s.max(s.splat(-limit), s.min(s.splat(limit), up));
                s.mul(times_sigmoid(s, x, s.mul(x, s.splat(slope))), s.add(up, s.splat(shift)))
            }),
        })
    }

    pub fn silu(self, x: &mut [f32]) {
        dispatch!(self, |s| update!(s, x in x => times_sigmoid(s, x, x)))
    }

    /// `out = Σ inputs * weights`, over the taps of a convolution that keeps channels apart.
    pub fn convolve(self, out: &mut [f32], taps: &mut dyn Iterator<Item = [&[f32]; 2]>) {
        out.fill(0.0);
        dispatch!(self, |s| {
            for [inputs, weights] in taps {
                update!(s, sum in out, x in inputs, w in weights => s.mul_add(x, w, sum));
            }
        })
    }

    /// `x = cap * tanh(x / cap)`
    pub fn soft_cap(self, x: &mut [f32], cap: f32) {
        dispatch!(self, |s| update!(s, x in x => {
            let doubled = times_sigmoid(s, s.splat(2.0 * cap), s.mul(x, s.splat(2.0 / cap)));
            s.sub(doubled, s.splat(cap))
        }))
    }

    /// `x += factor * y`
    pub fn add_scaled(self, x: &mut [f32], factor: f32, y: &[f32]) {
        dispatch!(self, |s| update!(s, x in x, y in y => s.mul_add(y, s.splat(factor), x)))
    }

    /// `x += y`
    pub fn add(self, x: &mut [f32], y: &[f32]) {
        self.add_scaled(x, 1.0, y);
    }

    /// `x *= y`
    pub fn multiply(self, x: &mut [f32], y: &[f32]) {
        dispatch!(self, |s| update!(s, x in x, y in y => s.mul(x, y)))
    }

    pub fn scale(self, x: &mut [f32], factor: f32) {
        dispatch!(self, |s| update!(s, x in x => s.mul(x, s.splat(factor))))
    }

    pub fn dot(self, x: &[f32], y: &[f32]) -> f32 {
        dispatch!(self, |s| dot(s, x, y))
    }

    /// The largest value, or NaN if there is one.
    pub fn max(self, x: &[f32]) -> f32 {
        dispatch!(self, |s| {
            let (mut max, mut magnitude) = (s.splat(f32::NEG_INFINITY), s.splat(0.0));
            for chunk in x.chunks(lanes(s)) {
                let x = s.read_or(chunk, f32::NEG_INFINITY);
                max = s.max(max, x);
                magnitude = s.add(magnitude, s.abs(x));
            }
            if s.sum_lanes(magnitude).is_nan() { f32::NAN } else { s.max_lanes(max) }
        })
    }

    /// `ln(Σ exp(x))`: subtracting it turns logits into log-probabilities.
    pub fn log_sum_exp(self, x: &[f32]) -> f32 {
        let max = self.max(x);
        if !max.is_finite() {
            return max;
        }
        dispatch!(self, |s| {
            // Short runs in f32, added up in f64, keep a large vocabulary accurate.
            let mut total = 0.0;
            for run in x.chunks(1024) {
                let mut sum = s.splat(0.0);
                for chunk in run.chunks(lanes(s)) {
                    sum = s
                        .add(sum, exp(s, s.sub(s.read_or(chunk, f32::NEG_INFINITY), s.splat(max))));
                }
                total += f64::from(s.sum_lanes(sum));
            }
            max + total.ln() as f32
        })
    }
}

#[inline(always)]
pub(crate) fn dot<S: Simd>(s: S, x: &[f32], y: &[f32]) -> f32 {
    assert_eq!(x.len(), y.len());
    let mut sums = [s.splat(0.0); 4];
    let (xs, ys) = (x.chunks_exact(4 * S::LANES), y.chunks_exact(4 * S::LANES));
    for (x, y) in xs.remainder().chunks(S::LANES).zip(ys.remainder().chunks(S::LANES)) {
        sums[0] = s.mul_add(s.read(x), s.read(y), sums[0]);
    }
    for (x, y) in xs.zip(ys) {
        for i in 0..4 {
            sums[i] = s.mul_add(s.read(&x[i * S::LANES..]), s.read(&y[i * S::LANES..]), sums[i]);
        }
    }
    s.sum_lanes(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3])))
}

/// `x * sigmoid(z)`
#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, x: S::F, z: S::F) -> S::F {
    // The limit keeps `exp` finite, and the quotient clear of slow subnormal numbers.
    let exponent = s.min(s.splat(60.0), s.sub(s.splat(0.0), z));
    s.div(x, s.add(s.splat(1.0), exp(s, exponent)))
}

/// `exp(x)` for `x` up to 88, within 3e-7 of its value. It is exactly zero from -88 down.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    exp_each(s, [x])[0]
}

/// Each step waits for the one before, so several vectors go through them side by side.
#[inline(always)]
pub(crate) fn exp_each<S: Simd, const N: usize>(s: S, mut x: [S::F; N]) -> [S::F; N] {
    // ln 2 in two parts, the first so short that its product with `n` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let (mut n, mut series) = (x, [s.splat(1.0 / 720.0); N]);
    for i in 0..N {
        x[i] = s.max(s.splat(-88.0), x[i]);
        n[i] = s.round(s.mul(x[i], s.splat(LOG2_E)));
    }
    for part in LN_2 {
        for i in 0..N {
            x[i] = s.mul_add(n[i], s.splat(-part), x[i]);
        }
    }
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        for i in 0..N {
            series[i] = s.mul_add(series[i], x[i], s.splat(term));
        }
    }
    for i in 0..N {
        series[i] = s.mul(series[i], s.pow2(n[i]));
    }
    series
}

/// The largest magnitude in `x`, or NaN if any value is not finite.
#[inline(always)]
pub(crate) fn max_magnitude<S: Simd>(s: S, x: &[f32]) -> f32 {
    let mut found = [(s.splat(0.0), s.splat(0.0)); 2];
    let pairs = x.chunks_exact(2 * S::LANES);
    for chunk in pairs.remainder().chunks(S::LANES) {
        found[0] = note_magnitude(s, found[0], s.read(chunk));
    }
    for pair in pairs {
        for i in 0..2 {
            found[i] = note_magnitude(s, found[i], s.read(&pair[i * S::LANES..]));
        }
    }
    s.max_lanes(s.max(found[0].0, found[1].0)) + s.sum_lanes(s.add(found[0].1, found[1].1))
}

/// `poison` stays zero while all values are finite.
#[inline(always)]
fn note_magnitude<S: Simd>(s: S, (max, poison): (S::F, S::F), x: S::F) -> (S::F, S::F) {
    (s.max(max, s.abs(x)), s.add(poison, s.sub(x, x)))
}
