//! Constraints, compiled on the caller's thread.

use pyo3::prelude::*;

use crate::errors::raise;

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Vocabulary(citric_engine::Vocabulary);

#[pymethods]
impl Vocabulary {
    #[new]
    fn new(py: Python, pieces: Vec<Option<Vec<u8>>>, ends: Vec<u32>) -> PyResult<Self> {
        py.detach(|| citric_engine::Vocabulary::new(pieces, &ends)).map(Self).map_err(raise)
    }

    fn compile(&self, py: Python, kind: &str, source: &str) -> PyResult<Grammar> {
        py.detach(|| self.0.compile(kind, source)).map(Grammar).map_err(raise)
    }
}

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Grammar(pub citric_engine::Grammar);
