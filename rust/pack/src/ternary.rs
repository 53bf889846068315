//! Finds float matrices whose values are ternary, and packs them without loss.

use std::ops::Range;

use citric_checkpoint::{Form, Tensor};
use citric_pool::Team;

use crate::encode;
use crate::quantize::largest_magnitude;

/// The ternary form with the fewest scales that holds every value exactly.
pub fn form_of(tensor: &Tensor, team: &Team) -> Option<Form> {
    // Most matrices fail at once.
    form_of_first_row(tensor)?;
    let (rows, step) = (tensor.rows(), tensor.piece_rows());
    let pieces = team.map(rows.div_ceil(step), |piece| {
        widest_group(tensor, piece * step..rows.min((piece + 1) * step))
    });
    let index = pieces.into_iter().try_fold(0, |all, piece| Some(piece?.max(all)))?;
    Some(Form::TERNARY[index])
}

pub fn form_of_first_row(tensor: &Tensor) -> Option<Form> {
    widest_group(tensor, 0..1).map(|index| Form::TERNARY[index])
}

/// An index into [`Form::TERNARY`].
fn widest_group(tensor: &Tensor, rows: Range<usize>) -> Option<usize> {
    let cols = tensor.cols();
    let span = |index: usize| Some(Form::TERNARY.get(index)?.format()?.scale_span(cols));
    let (mut values, mut index) = (vec![0.0; cols], 0);
    for row in rows {
        tensor.read_floats(row, &mut values);
        while !values.chunks(span(index)?).all(is_ternary) {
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

/// Appends a row's codes, and a scale for every `span` columns.
pub fn pack(values: &[f32], span: usize, codes: &mut Vec<u8>, scales: &mut Vec<f32>) {
    encode::trit5(values, |value| u8::from(value >= 0.0) + u8::from(value > 0.0), codes);
    scales.extend(values.chunks(span).map(largest_magnitude));
}
