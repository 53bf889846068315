//! Finds float matrices whose values are ternary, and packs them without loss.

use std::ops::Range;

use citric_formats::Format;
use citric_pool::Team;

use super::quantize::largest_magnitude;
use crate::Tensor;

/// Widest first. Each is a multiple of the next, so what fits one fits all the later ones.
const GROUPS: [Option<usize>; 5] = [None, Some(256), Some(128), Some(64), Some(32)];

pub fn formats() -> impl Iterator<Item = Format> {
    GROUPS.into_iter().map(|group| Format::Ternary { group })
}

/// The ternary format with the fewest scales that holds every value exactly.
pub fn format_of(tensor: &Tensor, team: &Team) -> Option<Format> {
    // Most matrices fail at once.
    widest_group(tensor, 0..1)?;
    let (rows, step) = (tensor.rows(), tensor.piece_rows());
    let pieces = team.map(rows.div_ceil(step), |piece| {
        widest_group(tensor, piece * step..rows.min((piece + 1) * step))
    });
    formats().nth(pieces.into_iter().try_fold(0, |all, piece| Some(piece?.max(all)))?)
}

pub fn format_of_rows(tensor: &Tensor, rows: Range<usize>) -> Option<Format> {
    formats().nth(widest_group(tensor, rows)?)
}

/// An index into [`GROUPS`].
fn widest_group(tensor: &Tensor, rows: Range<usize>) -> Option<usize> {
    let mut values = vec![0.0; tensor.cols()];
    let mut index = 0;
    for row in rows {
        tensor.read_floats(row, &mut values);
        while !values.chunks(GROUPS.get(index)?.unwrap_or(values.len())).all(is_ternary) {
            index += 1;
        }
    }
    Some(index)
}

fn is_ternary(values: &[f32]) -> bool {
    let scale = largest_magnitude(values);
    values
        .iter()
        .fold(scale.is_finite(), |all, value| all & ((*value == 0.0) | (value.abs() == scale)))
}

/// Appends a row as trit5: byte `b` is the sum of `(sign[5b + i] + 1) * 3^i`, padded with zeros.
pub fn pack(values: &[f32], span: usize, codes: &mut Vec<u8>, scales: &mut Vec<f32>) {
    let byte = |five: &[f32; 5]| {
        five.iter()
            .rev()
            .fold(0, |byte, &value| 3 * byte + u8::from(value >= 0.0) + u8::from(value > 0.0))
    };
    let (whole, tail) = values.as_chunks();
    codes.extend(whole.iter().map(byte));
    if !tail.is_empty() {
        codes.push(byte(&std::array::from_fn(|i| tail.get(i).copied().unwrap_or(0.0))));
    }
    scales.extend(values.chunks(span).map(largest_magnitude));
}
