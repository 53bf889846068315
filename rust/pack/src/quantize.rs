//! Rounds blocks of floats to GGML's Q4_0 and Q8_0. The loops are shaped for the vectoriser.

use std::array;

use citric_formats::BLOCK;
use half::f16;

use crate::encode;

/// Where the search may put a block's extreme value, in steps from zero. Plain Q4_0 puts it at 8.
const REACHES: [f32; 8] = [7.0, 7.3, 7.6, 7.8, 8.0, 8.3, 8.6, 9.0];

/// Where a few columns matter most, it pays to look longer for a grid that happens to suit them.
/// A negative reach puts the extreme value on the side that has one code fewer.
const MANY_REACHES: [f32; 48] = {
    let (mut reaches, mut index) = ([0.0; 48], 0);
    while index < reaches.len() {
        let place = index as f32;
        reaches[index] = if index < 32 { 6.0 + 0.11 * place } else { -5.6 - 0.14 * (place - 32.0) };
        index += 1;
    }
    reaches
};

/// No column counts for less than this share of its block's most important one.
const LEAST_IMPORTANCE: f32 = 1e-4;

/// Adding this leaves a small number's nearest integer in the low bits of the sum.
const ROUNDER: f32 = 12_582_912.0;

/// NaN if there is one, since its bits are above those of any number.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(
        values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits() as i32)) as u32,
    )
}

/// Each column's importance within its block. `None` if calibration broke down.
pub fn block_weights(importance: &[f32]) -> Option<Vec<[f32; BLOCK]>> {
    let weights = |block: &[f32]| {
        let most = largest_magnitude(block).max(f32::MIN_POSITIVE);
        array::from_fn(|j| block.get(j).map_or(0.0, |value| value / most).max(LEAST_IMPORTANCE))
    };
    largest_magnitude(importance)
        .is_finite()
        .then(|| importance.chunks(BLOCK).map(weights).collect())
}

/// `None` if the values are not finite, or the scale is beyond `f16`.
pub fn q4_0(values: &[f32; BLOCK], importance: Option<&[f32; BLOCK]>) -> Option<[u8; 18]> {
    let scale = match importance {
        Some(importance) => q4_0_scale(values, importance, &MANY_REACHES),
        None => q4_0_scale(values, &[1.0; BLOCK], &REACHES),
    };
    round(values, scale, -8.0, 7.0).map(|(scale, levels)| encode::q4_0(scale, &levels))
}

/// A scale for values that will yet move a little, so that a long search would be wasted.
pub fn rough_q4_0_scale(values: &[f32; BLOCK], importance: &[f32; BLOCK]) -> Option<f16> {
    stored(q4_0_scale(values, importance, &REACHES))
}

fn q4_0_scale<const N: usize>(
    values: &[f32; BLOCK],
    importance: &[f32; BLOCK],
    reaches: &[f32; N],
) -> f32 {
    let largest = largest_magnitude(values);
    if !largest.is_normal() {
        return largest;
    }
    // The extreme value takes the negative side, which has one more code.
    let is_positive = values.iter().fold(false, |any, &value| any | (value == largest));
    let unit = if is_positive { -largest } else { largest };
    unit * best_step(values, 1.0 / unit, importance, reaches)
}

pub fn q8_0(values: &[f32; BLOCK]) -> Option<[u8; 34]> {
    let scale = largest_magnitude(values) / 127.0;
    round(values, scale, -127.0, 127.0).map(|(scale, levels)| encode::q8_0(scale, &levels))
}

/// Rounds the values, which `factor` brings within ±1, at each reach. Then fits a step to
/// each set of codes by weighted least squares, and returns the step with the least error.
///
/// Besides its importance, a value weighs more if it is large. On SmolLM2-135M that lowers
/// perplexity by 2% against plain Q4_0, which an unweighted search does not.
#[inline(never)]
fn best_step<const N: usize>(
    values: &[f32; BLOCK],
    factor: f32,
    importance: &[f32; BLOCK],
    reaches: &[f32; N],
) -> f32 {
    let (mut values, mut squares) = (*values, [0.0; 4]);
    for values in values.as_chunks_mut::<4>().0 {
        for (value, squares) in values.iter_mut().zip(&mut squares) {
            *value *= factor;
            *squares += *value * *value;
        }
    }
    let mean_square = squares.iter().sum::<f32>() / BLOCK as f32;
    let weights: [f32; BLOCK] =
        array::from_fn(|j| importance[j] * (values[j] * values[j] + mean_square).sqrt());
    let (mut agreement, mut energy) = ([0.0; N], [0.0; N]);
    for (value, weight) in values.iter().zip(&weights) {
        for lane in 0..N {
            let code = ((value * reaches[lane]).clamp(-8.0, 7.0) + ROUNDER) - ROUNDER;
            agreement[lane] += weight * code * value;
            energy[lane] += weight * code * code;
        }
    }
    let steps: [f32; N] = array::from_fn(|lane| agreement[lane] / energy[lane]);
    let gain = |lane: usize| (steps[lane] * agreement[lane]).to_bits();
    steps[(0..N).max_by_key(|&lane| gain(lane)).unwrap_or(0)]
}

#[inline(always)]
fn stored(scale: f32) -> Option<f16> {
    Some(f16::from_f32_const(scale)).filter(|stored| stored.is_finite())
}

/// The scale as it is stored, and the nearest levels under it.
#[inline(always)]
fn round(values: &[f32; BLOCK], scale: f32, least: f32, most: f32) -> Option<(f16, [i8; BLOCK])> {
    let stored = stored(scale)?;
    let scale = stored.to_f32_const();
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let mut levels = [0; BLOCK];
    for (level, value) in levels.iter_mut().zip(values) {
        *level = ((value * inverse).clamp(least, most) + ROUNDER).to_bits() as i8;
    }
    Some((stored, levels))
}

#[cfg(test)]
mod tests {
    use citric_checkpoint::Encoding;
    use citric_checkpoint::testing::{coded_values_of, stored_tensor};
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{Random, seeded};

    fn decoded(encoding: Encoding, block: &[u8]) -> [f32; BLOCK] {
        coded_values_of(&stored_tensor(block, encoding, 1, BLOCK)).try_into().unwrap()
    }

    fn squared_error(a: &[f32], b: &[f32]) -> f32 {
        a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum()
    }

    /// What the search minimises.
    fn weighted_error(values: &[f32; BLOCK], found: &[f32]) -> f32 {
        let mean_square = squared_error(values, &[0.0; BLOCK]) / BLOCK as f32;
        values.iter().zip(found).map(|(a, b)| (a * a + mean_square).sqrt() * (a - b).powi(2)).sum()
    }

    fn plain_q4_0(values: &[f32; BLOCK]) -> [f32; BLOCK] {
        let extreme = values.iter().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap();
        let scale = f16::from_f32(extreme / -8.0).to_f32();
        values.map(|value| (value / scale).round().clamp(-8.0, 7.0) * scale)
    }

    #[test]
    fn the_search_beats_plain_rounding() {
        let mut random = Random(1);
        let (mut searched, mut plain) = (0.0, 0.0);
        for _ in 0..2000 {
            let values = std::array::from_fn(|_| 0.02 * random.normal());
            let (ours, theirs) =
                (decoded(Encoding::Q4_0, &q4_0(&values, None).unwrap()), plain_q4_0(&values));
            assert!(weighted_error(&values, &ours) < 1.01 * weighted_error(&values, &theirs));
            searched += squared_error(&values, &ours);
            plain += squared_error(&values, &theirs);
        }
        assert!(searched < 0.91 * plain, "{searched} against {plain}");
    }

    #[test]
    fn an_important_column_is_rounded_more_closely() {
        let mut random = Random(1);
        let importance =
            block_weights(&array::from_fn::<_, BLOCK, _>(|j| if j == 5 { 100.0 } else { 1.0 }))
                .unwrap();
        let mut errors = [0.0; 2];
        for _ in 0..500 {
            let values = array::from_fn(|_| random.normal());
            for (error, importance) in errors.iter_mut().zip([None, importance.first()]) {
                let found = decoded(Encoding::Q4_0, &q4_0(&values, importance).unwrap());
                *error += (found[5] - values[5]).powi(2);
            }
        }
        assert!(errors[1] < 0.2 * errors[0], "{errors:?}");
        assert_eq!(block_weights(&[1.0, f32::NAN]), None);
    }

    #[test]
    fn values_on_a_q4_0_grid_are_kept() {
        let values = std::array::from_fn(|j| (j % 16) as f32 * 0.25 - 2.0);
        assert_eq!(decoded(Encoding::Q4_0, &q4_0(&values, None).unwrap()), values);
    }

    #[test]
    fn vanishing_values_become_zero() {
        for value in [0.0, 1e-42, 1e-20] {
            assert_eq!(
                decoded(Encoding::Q4_0, &q4_0(&[value; BLOCK], None).unwrap()),
                [0.0; BLOCK]
            );
            assert_eq!(decoded(Encoding::Q8_0, &q8_0(&[value; BLOCK]).unwrap()), [0.0; BLOCK]);
        }
    }

    #[test]
    fn values_that_no_scale_can_hold_are_refused() {
        for value in [f32::NAN, -f32::NAN, f32::INFINITY, -1e9, f32::MAX] {
            let mut values = [0.5; BLOCK];
            values[17] = value;
            assert_eq!((q4_0(&values, None), q8_0(&values)), (None, None), "{value}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn eight_bits_are_within_half_a_step(values in prop::array::uniform32(-100.0_f32..100.0)) {
            let step = largest_magnitude(&values) / 127.0;
            for (found, value) in decoded(Encoding::Q8_0, &q8_0(&values).unwrap()).iter().zip(values) {
                prop_assert!((found - value).abs() <= 0.501 * step);
            }
        }
    }
}
