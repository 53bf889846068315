//! A tensor in a model's files.

use citric_checkpoint::{Form, Role, Tensor};
use numpy::PyArray2;
use pyo3::prelude::*;

use crate::arrays::filled;
use crate::errors::model_error;

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Matrix {
    role: Option<Role>,
    tensor: Tensor,
}

impl Matrix {
    pub fn new(role: Option<Role>, tensor: &Tensor) -> Self {
        Self { role, tensor: tensor.clone() }
    }
}

#[pymethods]
impl Matrix {
    #[getter]
    fn name(&self) -> &str {
        self.tensor.name()
    }

    #[getter]
    fn role(&self) -> String {
        self.role.map(|role| role.to_string()).unwrap_or_default()
    }

    #[getter]
    fn layer(&self) -> Option<usize> {
        self.role?.layer()
    }

    #[getter]
    fn is_auxiliary(&self) -> bool {
        self.role.is_some_and(Role::is_auxiliary)
    }

    #[getter]
    fn writes_residual(&self) -> bool {
        self.role.is_some_and(Role::writes_residual)
    }

    #[getter]
    fn shape(&self) -> (usize, usize) {
        (self.tensor.rows(), self.tensor.cols())
    }

    #[pyo3(signature = (start=0, stop=usize::MAX))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        start: usize,
        stop: usize,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let (rows, cols) = (start..stop.min(self.tensor.rows()), self.tensor.cols());
        filled(py, [rows.len(), cols], |values| {
            for (row, values) in rows.zip(values.chunks_exact_mut(cols)) {
                self.tensor.read_floats(row, values);
            }
            self.tensor.release();
        })
    }

    fn read_q8_0<'py>(
        &self,
        py: Python<'py>,
        start: usize,
        stop: usize,
    ) -> PyResult<Bound<'py, PyArray2<u8>>> {
        let rows = start..stop.min(self.tensor.rows());
        let shape = [rows.len(), Form::Q8_0.row_bytes(self.tensor.cols())];
        let packed = py.detach(|| citric_pack::rows_as_q8_0(&self.tensor, rows));
        self.tensor.release();
        let packed = packed.map_err(model_error)?;
        filled(py, shape, |bytes| bytes.copy_from_slice(&packed))
    }
}
