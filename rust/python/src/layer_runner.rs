//! The transformer one layer at a time, with its matrix products done in Python.

use std::path::PathBuf;

use citric_checkpoint::{Layer, Role};
use citric_model::Options;
use citric_pool::Pool;
use numpy::{PyArray2, PyReadonlyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arguments::{Int, layout, optional_positive};
use crate::arrays::{contents, filled};
use crate::checkpoint::Checkpoint;
use crate::matrix::Matrix;
use crate::relay::Callbacks;

#[pyclass(module = "citric_rs._core")]
pub struct LayerRunner {
    runner: citric_model::LayerRunner,
    pool: Pool,
}

#[pymethods]
impl LayerRunner {
    #[new]
    #[pyo3(signature = (
        checkpoint, *, cache_dir, weights="f32", threads=None, context=None, seed_prompts=None,
        progress=None,
    ))]
    #[expect(clippy::too_many_arguments)]
    fn new<'py>(
        py: Python<'py>,
        checkpoint: &Checkpoint,
        cache_dir: PathBuf,
        weights: &str,
        threads: Option<Int>,
        context: Option<Int>,
        seed_prompts: Option<Bound<'py, PyAny>>,
        progress: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        let options = Options { cache_dir, ..layout(weights, "exact", "auto", context)? };
        let threads = optional_positive("threads", threads)?;
        Callbacks { progress, seed_prompts, multiply: None }.serve(py, |relay| {
            let options = Options {
                seed_prompts: &|| relay.seed_prompts(),
                note: &|text| relay.note(text),
                ..options
            };
            let pool = Pool::new(threads)?;
            let progress = |stage: &str, done, total| relay.progress(stage, done, total);
            let runner = pool.run(|team| {
                citric_model::LayerRunner::open(&checkpoint.0, &options, team, &progress)
            })?;
            Ok(Self { runner, pool })
        })
    }

    fn __len__(&self) -> usize {
        self.runner.config().layers.len()
    }

    #[getter]
    fn head(&self) -> Matrix {
        Matrix::new(Some(Role::Head), &self.runner.weights().head)
    }

    #[getter]
    fn is_tied(&self) -> bool {
        let weights = self.runner.weights();
        weights.head.name() == weights.embedding.name()
    }

    #[getter]
    fn residual_scale(&self) -> f32 {
        self.runner.config().residual_scale
    }

    #[getter]
    fn logit_scale(&self) -> f32 {
        self.runner.config().logit_scale
    }

    #[getter]
    fn logit_softcap(&self) -> Option<f32> {
        self.runner.config().logit_softcap
    }

    #[getter]
    fn norms_outputs(&self) -> bool {
        self.runner.weights().layers.iter().any(Layer::norms_outputs)
    }

    fn can_start_at(&self, layer: usize) -> bool {
        self.runner.can_start_at(layer)
    }

    fn embed(&mut self, windows: Vec<Vec<u32>>, multiply: Bound<PyAny>) -> PyResult<Stream> {
        let (py, Self { runner, pool }) = (multiply.py(), self);
        let stream =
            Callbacks { multiply: Some(multiply), ..Callbacks::default() }.serve(py, |relay| {
                Ok(pool
                    .run(|team| runner.embed(team, windows, &|product| relay.multiply(product)))?)
            })?;
        Ok(Stream { stream, hidden_size: runner.config().hidden_size })
    }

    fn advance(&mut self, stream: &mut Stream, multiply: Bound<PyAny>) -> PyResult<()> {
        if !stream.stream.is_halfway {
            self.advance_half(stream, multiply.clone())?;
        }
        self.advance_half(stream, multiply)
    }

    fn advance_half(&mut self, stream: &mut Stream, multiply: Bound<PyAny>) -> PyResult<()> {
        if stream.stream.layer >= self.__len__() {
            return Err(PyValueError::new_err("the stream has passed the last layer"));
        }
        let (py, Self { runner, pool }, stream) = (multiply.py(), self, &mut stream.stream);
        Callbacks { multiply: Some(multiply), ..Callbacks::default() }.serve(py, |relay| {
            Ok(pool.run(|team| runner.advance(team, stream, &|product| relay.multiply(product)))?)
        })
    }
}

#[pyclass(module = "citric_rs._core")]
pub struct Stream {
    stream: citric_model::Stream,
    hidden_size: usize,
}

#[pymethods]
impl Stream {
    fn states<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let states = self.stream.states();
        filled(py, [states.len() / self.hidden_size, self.hidden_size], |copy| {
            copy.copy_from_slice(states)
        })
    }

    #[pyo3(signature = (layer, states, halfway=false))]
    fn restart(
        &mut self,
        layer: usize,
        states: PyReadonlyArray2<f32>,
        halfway: bool,
    ) -> PyResult<()> {
        let own = self.stream.states();
        own.copy_from_slice(contents(&states, [own.len() / self.hidden_size, self.hidden_size])?);
        (self.stream.layer, self.stream.is_halfway) = (layer, halfway);
        Ok(())
    }
}
