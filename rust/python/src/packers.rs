//! The bits of the packed forms, for `citric convert`.

use citric_checkpoint::Form;
use citric_formats::BLOCK;
use citric_pack::encode;
use numpy::{PyArray2, PyArrayMethods, PyReadonlyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arrays::{contents, filled};

#[pyfunction]
pub fn row_bytes(form: &str, cols: usize) -> PyResult<usize> {
    Ok(named(form)?.row_bytes(cols))
}

#[pyfunction]
pub fn pack_blocks<'py>(
    form: &str,
    scales: PyReadonlyArray2<'py, f32>,
    levels: PyReadonlyArray2<'py, i8>,
) -> PyResult<Bound<'py, PyArray2<u8>>> {
    let (py, form, dims) = (scales.py(), named(form)?, scales.dims());
    let (rows, cols) = (dims[0], dims[1] * BLOCK);
    let (scales, levels) = (contents(&scales, [rows, dims[1]])?, contents(&levels, [rows, cols])?);
    let packed = encode::blocks(form, scales, levels.as_chunks().0)
        .ok_or_else(|| PyValueError::new_err(format!("{form:?} is not made of blocks")))?;
    filled(py, [rows, form.row_bytes(cols)], |bytes| bytes.copy_from_slice(&packed))
}

#[pyfunction]
pub fn pack_trits<'py>(digits: PyReadonlyArray2<'py, u8>) -> PyResult<Bound<'py, PyArray2<u8>>> {
    let (py, dims) = (digits.py(), digits.dims());
    let (rows, cols) = (dims[0], dims[1]);
    let (digits, mut packed) = (contents(&digits, [rows, cols])?, Vec::new());
    if digits.iter().any(|&digit| digit > 2) {
        return Err(PyValueError::new_err("a digit must be 0, 1 or 2"));
    }
    for row in 0..rows {
        encode::trit5(&digits[row * cols..][..cols], |digit| digit, &mut packed);
    }
    filled(py, [rows, Form::MixedTernary.row_bytes(cols)], |bytes| bytes.copy_from_slice(&packed))
}

fn named(name: &str) -> PyResult<Form> {
    let form = Form::CONVERTED.into_iter().find(|form| form.codes_name() == name);
    form.ok_or_else(|| PyValueError::new_err(format!("no form is named {name:?}")))
}
