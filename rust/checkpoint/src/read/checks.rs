//! Checks that a tensor has the shape, the length and the values that the model needs.

use super::source::Entry;
use crate::{Encoding, Error, Result, Tensor};

pub fn readable_encoding(name: &str, entry: &Entry) -> Result<Encoding> {
    entry.encoding.clone().map_err(|dtype| {
        Error::unsupported(
            format!("the type {dtype} of tensor `{name}`"),
            "use the model's F32, F16 or BF16 weights, or a GGUF file",
        )
    })
}

/// The entry as a matrix of `shape`. A vector makes one row.
pub fn checked(name: &str, entry: Entry, shape: &[usize]) -> Result<Tensor> {
    let encoding = readable_encoding(name, &entry)?;
    let significant =
        |shape: &[usize]| shape.iter().copied().skip_while(|&size| size == 1).collect::<Vec<_>>();
    if significant(&entry.shape) != significant(shape) {
        return Err(Error::Shape { name: name.into(), found: entry.shape, expected: shape.into() });
    }
    let cols = shape[shape.len() - 1];
    let rows: usize = shape[..shape.len() - 1].iter().product();
    let (found, expected) = (entry.bytes.len(), rows.saturating_mul(encoding.row_bytes(cols)));
    if found != expected {
        return Err(Error::Damaged(format!("tensor `{name}` has {found} bytes, not {expected}")));
    }
    let mut tensor = Tensor::new(name, entry.bytes, encoding, rows, cols);
    if let Some(rotation) = entry.rotation {
        tensor = tensor.with_input_map(rotation, 0);
    }
    match entry.scale {
        Some(scale) if scale.is_finite() => Ok(tensor.scaled(scale)),
        Some(_) => Err(Error::not_finite(name)),
        None => Ok(tensor),
    }
}

/// The entry in the shape that it declares. Anything but a matrix makes one row.
pub fn as_matrix(name: &str, entry: &Entry) -> Result<Tensor> {
    let len = entry.shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size));
    let Some(len) = len.filter(|len| (1..=entry.bytes.len()).contains(len)) else {
        return Err(Error::Damaged(format!("tensor `{name}` has the shape {:?}", entry.shape)));
    };
    let shape = if entry.shape.len() == 2 { entry.shape.clone() } else { vec![len] };
    checked(name, Entry { shape: shape.clone(), ..entry.clone() }, &shape)
}

/// Row after row.
pub fn finite_values(tensor: &Tensor) -> Result<Vec<f32>> {
    let mut values = vec![0.0; tensor.len()];
    for (row, values) in values.chunks_exact_mut(tensor.cols()).enumerate() {
        tensor.read_floats(row, values);
    }
    if values.iter().all(|value| value.is_finite()) {
        Ok(values)
    } else {
        Err(Error::not_finite(tensor.name()))
    }
}
