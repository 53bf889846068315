//! A model's files, before they are loaded.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;

use citric_checkpoint::END_TOKENS;
use citric_model::{Model, check_matrices};
use citric_pool::{Pool, Team};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pythonize::pythonize;

use crate::arguments::{Int, isa, layout, optional_positive, precision};
use crate::errors::{model_error, raise};
use crate::matrix::Matrix;
use crate::relay::Callbacks;

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Checkpoint(pub citric_checkpoint::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    #[pyo3(signature = (path, overlay=None))]
    fn new(py: Python, path: PathBuf, overlay: Option<PathBuf>) -> PyResult<Self> {
        let open = || citric_checkpoint::Checkpoint::open_under(&path, overlay.as_deref());
        py.detach(open).map(Self).map_err(model_error)
    }

    #[staticmethod]
    fn open_draft(py: Python, path: PathBuf) -> PyResult<Self> {
        py.detach(|| citric_checkpoint::Checkpoint::open_draft(&path))
            .map(Self)
            .map_err(model_error)
    }

    fn multi_token_head(&self, py: Python) -> PyResult<Option<Self>> {
        Ok(py.detach(|| self.0.multi_token_head()).map_err(model_error)?.map(Self))
    }

    fn trace_draft(
        &self,
        py: Python,
        head: &Self,
        tokens: Vec<u32>,
        draft: Vec<u32>,
    ) -> PyResult<Vec<f32>> {
        let options = layout("f32", "auto", "auto", None)?;
        let trace = |team: &Team| {
            let progress = |_: &str, _, _| ControlFlow::Continue(());
            let mut model = Model::load(&self.0, &options, team, &progress)?;
            model.add_draft_head(&head.0, &options, team, &progress)?;
            model.trace_draft(team, &tokens, &draft)
        };
        py.detach(|| Ok(Pool::new(None)?.run(trace)?)).map_err(raise)
    }

    #[classattr]
    const END_TOKENS: [&'static str; END_TOKENS.len()] = END_TOKENS;

    #[staticmethod]
    fn check_support(start: &[u8]) -> PyResult<()> {
        citric_checkpoint::check_support(start).map_err(model_error)
    }

    fn config<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (config, facts) = (self.0.config(), PyDict::new(py));
        facts.set_item("architecture", &config.architecture)?;
        facts.set_item("vocab_size", config.vocab_size)?;
        facts.set_item("hidden_size", config.hidden_size)?;
        facts.set_item("context", config.context)?;
        facts.set_item("bos_token", config.bos_token)?;
        facts.set_item("has_experts", config.layers.iter().any(|layer| layer.experts.is_some()))?;
        facts.set_item("is_draft_head", config.draft_head.is_some())?;
        facts.set_item("has_head", self.0.has_head())?;
        facts.set_item("needs_bos", config.needs_bos)?;
        facts.set_item("stop_tokens", &config.stop_tokens)?;
        Ok(facts)
    }

    #[pyo3(signature = (weights="auto"))]
    fn summary<'py>(&self, py: Python<'py>, weights: &str) -> PyResult<Bound<'py, PyAny>> {
        let (precision, isa) = (precision(weights)?, isa()?);
        let summary = py.detach(|| citric_pack::summarize(&self.0, precision, isa));
        Ok(pythonize(py, &summary.map_err(model_error)?)?)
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

    fn fingerprint(&self) -> String {
        self.0.fingerprint()
    }

    fn matrices(&self) -> Vec<Matrix> {
        self.0.matrices().iter().map(|(role, tensor)| Matrix::new(Some(*role), tensor)).collect()
    }

    fn gguf_header(&self) -> PyResult<Option<Vec<u8>>> {
        self.0.gguf_header().map_err(model_error)
    }

    fn float_tensors(&self) -> Option<Vec<Matrix>> {
        Some(self.0.float_tensors()?.iter().map(|tensor| Matrix::new(None, tensor)).collect())
    }

    #[pyo3(signature = (threads=None))]
    fn check_matrices<'py>(
        &self,
        py: Python<'py>,
        threads: Option<Int>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (options, threads) =
            (layout("auto", "exact", "auto", None)?, optional_positive("threads", threads)?);
        let checks = Callbacks::default().serve(py, |relay| {
            let progress = |stage: &str, done, total| relay.progress(stage, done, total);
            Ok(Pool::new(threads)?
                .run(|team| check_matrices(&self.0, &options, team, &progress))?)
        })?;
        Ok(pythonize(py, &checks)?)
    }

    #[pyo3(signature = (prefix=""))]
    fn metadata<'py>(&self, py: Python<'py>, prefix: &str) -> PyResult<Bound<'py, PyAny>> {
        let chosen = self.0.metadata().map(|all| {
            all.iter().filter(|(key, _)| key.starts_with(prefix)).collect::<BTreeMap<_, _>>()
        });
        Ok(pythonize(py, &chosen)?)
    }
}

#[pyfunction]
pub fn float_tensors(py: Python<'_>, path: PathBuf) -> PyResult<Vec<Matrix>> {
    let tensors = py.detach(|| citric_checkpoint::float_tensors(&path)).map_err(model_error)?;
    Ok(tensors.iter().map(|tensor| Matrix::new(None, tensor)).collect())
}

#[pyfunction]
pub fn gguf_metadata(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyAny>> {
    let metadata = py.detach(|| citric_checkpoint::gguf_metadata(&path));
    Ok(pythonize(py, &metadata.map_err(model_error)?)?)
}
