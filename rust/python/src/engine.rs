//! A loaded model.

use std::path::PathBuf;
use std::time::Duration;

use citric_engine::Settings;
use citric_model::{Info, Options};
use citric_pool::Phase;
use numpy::{IntoPyArray, PyArray1, PyArray2, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pythonize::pythonize;

use crate::arguments::{self, Int, count, optional_positive};
use crate::checkpoint::Checkpoint;
use crate::errors::raise;
use crate::exit::call_python;
use crate::grammar::Grammar;
use crate::params;
use crate::relay::Callbacks;
use crate::request::{Embedding, Request, Scoring};
use crate::waiting::answer;

/// Of the serial work before a phase, and of each of its items.
type PhaseSeconds = (f64, Vec<f64>);

#[pyclass(frozen, module = "citric_rs._core")]
pub struct Engine {
    engine: citric_engine::Engine,
    info: Info,
}

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (
        checkpoint, *, cache_dir, weights="auto", head="auto", kv="auto", kv_budget=None,
        prefix_cache=true, threads=None, context=None, step_tokens=None, sketch_candidates=None,
        storage="auto", draft=None, seed_prompts=None, progress=None,
    ))]
    #[expect(clippy::too_many_arguments)]
    fn new<'py>(
        py: Python<'py>,
        checkpoint: &Checkpoint,
        cache_dir: PathBuf,
        weights: &str,
        head: &str,
        kv: &str,
        kv_budget: Option<Int>,
        prefix_cache: bool,
        threads: Option<Int>,
        context: Option<Int>,
        step_tokens: Option<Int>,
        sketch_candidates: Option<Int>,
        storage: &str,
        draft: Option<&Checkpoint>,
        seed_prompts: Option<Bound<'py, PyAny>>,
        progress: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        let options = Options {
            cache_dir,
            sketch_candidates: optional_positive("sketch_candidates", sketch_candidates)?,
            storage: arguments::storage(storage)?,
            ..arguments::layout(weights, head, kv, context)?
        };
        let step_tokens = optional_positive("step_tokens", step_tokens)?;
        let settings = Settings {
            threads: optional_positive("threads", threads)?,
            kv_budget: optional_positive("kv_budget", kv_budget)?,
            prefix_cache,
            step_tokens: step_tokens.unwrap_or(Settings::default().step_tokens),
        };
        let (engine, info) =
            Callbacks { progress, seed_prompts, multiply: None }.serve(py, |line| {
                let options = Options {
                    seed_prompts: &|| line.seed_prompts(),
                    note: &|text| line.note(text),
                    ..options
                };
                let progress = |stage: &str, done, total| line.progress(stage, done, total);
                citric_engine::Engine::load(
                    &checkpoint.0,
                    draft.map(|draft| &draft.0),
                    &options,
                    &settings,
                    &progress,
                )
            })?;
        Ok(Self { engine, info })
    }

    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let info = pythonize(py, &self.info)?;
        info.set_item("threads", self.engine.threads())?;
        info.set_item("kv_budget", self.engine.kv_budget())?;
        Ok(info)
    }

    fn capacity(&self) -> usize {
        self.engine.capacity()
    }

    fn usage<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(py, &answer(py, self.engine.usage())?)?)
    }

    #[pyo3(signature = (prompt, *, grammar=None, **params))]
    fn submit(
        slf: &Bound<Self>,
        prompt: Vec<Int>,
        grammar: Option<&Grammar>,
        params: Option<&Bound<PyDict>>,
    ) -> PyResult<Request> {
        let this = slf.get();
        let mut params = params.map(params::read).transpose()?.unwrap_or_default();
        params.grammar = grammar.map(|grammar| grammar.0.clone());
        let has_logprobs = params.logprobs.is_some();
        let request = this.engine.submit(this.prompt(prompt)?, params).map_err(raise)?;
        Ok(Request::new(request, has_logprobs, slf.clone().into_any().unbind()))
    }

    fn logits<'py>(
        &self,
        py: Python<'py>,
        token_ids: Vec<Int>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let shape = [token_ids.len(), self.engine.shape().vocab_size];
        let logits = answer(py, self.engine.logits(self.prompt(token_ids)?))?;
        array(py, logits)?.reshape(shape)
    }

    fn score<'py>(
        &self,
        py: Python<'py>,
        token_ids: Vec<Int>,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        array(py, answer(py, self.engine.score(self.prompt(token_ids)?))?)
    }

    #[pyo3(signature = (context, endings, alternatives=0))]
    fn score_endings(
        &self,
        context: Vec<Int>,
        endings: Vec<Vec<Int>>,
        alternatives: Int,
    ) -> PyResult<Scoring> {
        let endings = endings.into_iter().map(|ending| self.tokens("an ending", ending));
        let (endings, alternatives) =
            (endings.collect::<PyResult<Vec<_>>>()?, count("logprobs", alternatives)?);
        let pending = self.engine.score_endings(self.prompt(context)?, &endings, alternatives);
        pending.map(Scoring).map_err(raise)
    }

    fn embed(&self, token_ids: Vec<Int>, weights: Vec<f64>) -> PyResult<Embedding> {
        self.engine.embed(self.prompt(token_ids)?, weights).map(Embedding).map_err(raise)
    }

    fn compare_heads<'py>(
        &self,
        py: Python<'py>,
        token_ids: Vec<Int>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let comparison = answer(py, self.engine.compare_heads(self.prompt(token_ids)?))?;
        Ok(pythonize(py, &comparison)?)
    }

    fn set_profiling(&self, enabled: bool) -> PyResult<()> {
        self.engine.set_profiling(enabled).map_err(raise)
    }

    fn take_profile(&self, py: Python) -> PyResult<Vec<(&'static str, f64)>> {
        let phases = answer(py, self.engine.take_profile())?.into_iter();
        Ok(phases.map(|(phase, time)| (phase, time.as_secs_f64())).collect())
    }

    fn start_recording(&self) -> PyResult<()> {
        self.engine.start_recording().map_err(raise)
    }

    fn finish_recording(&self, py: Python) -> PyResult<Vec<Vec<PhaseSeconds>>> {
        let seconds = |Phase { serial, items }: &Phase| {
            (serial.as_secs_f64(), items.iter().map(Duration::as_secs_f64).collect())
        };
        let steps = answer(py, self.engine.finish_recording())?;
        Ok(steps.iter().map(|phases| phases.iter().map(seconds).collect()).collect())
    }

    fn clear_cache(&self, py: Python) -> PyResult<()> {
        answer(py, self.engine.clear_cache())
    }

    fn close(&self, py: Python) {
        py.detach(|| self.engine.close());
    }
}

impl Engine {
    fn prompt(&self, ids: Vec<Int>) -> PyResult<Vec<u32>> {
        self.tokens("the prompt", ids)
    }

    fn tokens(&self, place: &'static str, ids: Vec<Int>) -> PyResult<Vec<u32>> {
        let vocab_size = self.engine.shape().vocab_size;
        ids.into_iter().map(|id| arguments::token(place, id, vocab_size)).collect()
    }
}

/// Wraps `values` without a copy.
fn array(py: Python<'_>, values: Vec<f32>) -> PyResult<Bound<'_, PyArray1<f32>>> {
    // The numpy crate would panic if its own import failed or were interrupted.
    call_python(py, || py.import("numpy").map(|_| values.into_pyarray(py)))
}
