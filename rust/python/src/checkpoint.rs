//! A model's files, before they are loaded.

use std::path::PathBuf;

use citric_model::Model;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pythonize::pythonize;

use crate::arguments::{Int, layout, precision};
use crate::errors::{model_error, raise};

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Checkpoint(pub citric_checkpoint::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python, path: PathBuf) -> PyResult<Self> {
        py.detach(|| citric_checkpoint::Checkpoint::open(&path)).map(Self).map_err(model_error)
    }

    fn config<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (config, facts) = (self.0.config(), PyDict::new(py));
        facts.set_item("architecture", &config.architecture)?;
        facts.set_item("vocab_size", config.vocab_size)?;
        facts.set_item("context", config.context)?;
        facts.set_item("bos_token", config.bos_token)?;
        facts.set_item("stop_tokens", &config.stop_tokens)?;
        Ok(facts)
    }

    #[pyo3(signature = (weights="auto"))]
    fn summary<'py>(&self, py: Python<'py>, weights: &str) -> PyResult<Bound<'py, PyAny>> {
        let precision = precision(weights)?;
        Ok(pythonize(py, &py.detach(|| self.0.summary(precision)))?)
    }

    #[pyo3(signature = (*, weights="auto", head="auto", kv="auto", context=None))]
    fn preview<'py>(
        &self,
        py: Python<'py>,
        weights: &str,
        head: &str,
        kv: &str,
        context: Option<Int>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let options = layout(weights, head, kv, context)?;
        let info = py.detach(|| Model::preview(&self.0, &options));
        Ok(pythonize(py, &info.map_err(|error| raise(error.into()))?)?)
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.0.metadata())?)
    }
}

#[pyfunction]
pub fn gguf_metadata(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyAny>> {
    let metadata = py.detach(|| citric_checkpoint::gguf_metadata(&path));
    Ok(pythonize(py, &metadata.map_err(model_error)?)?)
}
