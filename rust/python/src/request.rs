//! Reading replies.

use std::sync::Arc;

use citric_engine::{Finish, Logprobs, Pending};
use pyo3::prelude::*;
use pythonize::pythonize;

use crate::errors::{machine_error, raise};
use crate::waiting::{wait, wait_for_ever};

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Request {
    request: citric_engine::Request,
    has_logprobs: bool,
    /// A reply goes on when the last other reference to its engine is gone.
    _engine: Py<PyAny>,
}

impl Request {
    pub fn new(request: citric_engine::Request, has_logprobs: bool, engine: Py<PyAny>) -> Self {
        Self { request, has_logprobs, _engine: engine }
    }

    fn wrap(&self, update: citric_engine::Update) -> Update {
        Update { update, has_logprobs: self.has_logprobs }
    }
}

#[pymethods]
impl Request {
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<Option<Update>> {
        let update = wait(py, timeout, |timeout| self.request.wait(timeout))?;
        Ok(update.map(|update| self.wrap(update)))
    }

    fn result(&self, py: Python) -> PyResult<Update> {
        Ok(self.wrap(wait_for_ever(py, |timeout| self.request.wait_for_end(timeout))?))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &self.request.stats().map_err(raise)?)?)
    }

    fn cancel(&self) {
        self.request.cancel();
    }

    fn notify(&self, doorbell: &Doorbell, key: u64) -> PyResult<()> {
        self.request.notify(doorbell.0.clone(), key).map_err(raise)
    }
}

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Update {
    update: citric_engine::Update,
    has_logprobs: bool,
}

type Pairs = Vec<(u32, f32)>;

#[pymethods]
impl Update {
    #[getter]
    fn token_ids(&self) -> &[u32] {
        &self.update.tokens
    }

    #[getter]
    fn logprobs(&self) -> Option<Vec<(f32, &Pairs)>> {
        let logprobs = self.update.logprobs.iter().map(|token| (token.chosen, &token.best));
        self.has_logprobs.then(|| logprobs.collect())
    }

    #[getter]
    fn first_logits(&self) -> Pairs {
        self.update.first_logits.iter().map(|best| (best.token, best.logit)).collect()
    }

    #[getter]
    fn finish_reason(&self) -> Option<&'static str> {
        self.update.finish.map(|finish| match finish {
            Finish::Stop(_) | Finish::Complete => "stop",
            Finish::Length => "length",
            Finish::Cancelled => "cancelled",
        })
    }

    #[getter]
    fn stop_token(&self) -> Option<u32> {
        match self.update.finish {
            Some(Finish::Stop(token)) => Some(token),
            _ => None,
        }
    }
}

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Scoring(pub Pending<Vec<Logprobs>>);

#[pymethods]
impl Scoring {
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<Option<Vec<(f32, Pairs)>>> {
        let found = wait(py, timeout, |timeout| self.0.wait(timeout))?;
        Ok(found.map(|tokens| tokens.into_iter().map(|token| (token.chosen, token.best)).collect()))
    }
}

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Embedding(pub Pending<Vec<f32>>);

#[pymethods]
impl Embedding {
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<Option<Vec<f32>>> {
        wait(py, timeout, |timeout| self.0.wait(timeout))
    }
}

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Doorbell(Arc<citric_engine::Doorbell>);

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> PyResult<Self> {
        let doorbell = citric_engine::Doorbell::new();
        doorbell
            .map(|doorbell| Self(doorbell.into()))
            .map_err(|error| machine_error(format!("cannot open a pipe to wait on: {error}")))
    }

    #[cfg(unix)]
    fn fileno(&self) -> i32 {
        std::os::fd::AsRawFd::as_raw_fd(&*self.0)
    }

    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<Vec<u64>> {
        Ok(wait(py, timeout, |timeout| self.0.wait(timeout))?.unwrap_or_default())
    }
}
