//! A request's parameters, to and from a dict. Their names and defaults are the engine's.

use citric_engine::Params;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use pythonize::{Depythonizer, pythonize};

use crate::errors::RequestError;

#[pyfunction]
pub fn default_params(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    Ok(pythonize(py, &Params::default())?)
}

/// A parameter that is `None` keeps its default.
pub fn read(keywords: &Bound<PyDict>) -> PyResult<Params> {
    let py = keywords.py();
    let given = keywords.iter().filter(|(_, value)| !value.is_none()).into_py_dict(py)?;
    serde_path_to_error::deserialize(&mut Depythonizer::from_object(&given)).map_err(|error| {
        let message = format!("{} {}", error.path(), error.inner());
        let cause = PyErr::from(error.into_inner());
        // What `Params` refuses comes as a plain `Exception`. A `TypeError` is left as it is.
        let is_refusal = cause.get_type(py).is(py.get_type::<PyException>());
        if is_refusal { RequestError::new_err(message) } else { cause }
    })
}
