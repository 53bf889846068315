//! NumPy's matrices, as slices.

use numpy::{
    Element, PyArray2, PyArrayMethods, PyReadonlyArray2, PyReadwriteArray2, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::exit::call_python;

/// A new array. NumPy allocates it, since it asks for huge pages.
pub fn filled<T: Element>(
    py: Python<'_>,
    shape: [usize; 2],
    fill: impl FnOnce(&mut [T]),
) -> PyResult<Bound<'_, PyArray2<T>>> {
    let empty = || py.import("numpy")?.call_method1("empty", (shape, numpy::dtype::<T>(py)));
    let array = call_python(py, empty)?.cast_into::<PyArray2<T>>()?;
    fill(array.readwrite().as_slice_mut()?);
    Ok(array)
}

pub fn contents_mut<'a, T: Element>(
    array: &'a mut PyReadwriteArray2<T>,
    shape: [usize; 2],
) -> PyResult<&'a mut [T]> {
    contents(array, shape)?;
    Ok(array.as_slice_mut()?)
}

pub fn contents<'a, T: Element>(
    array: &'a PyReadonlyArray2<T>,
    shape: [usize; 2],
) -> PyResult<&'a [T]> {
    if array.shape() != shape || !array.is_c_contiguous() {
        return Err(PyValueError::new_err(format!("expected an array of {shape:?} in C order")));
    }
    Ok(array.as_slice()?)
}
