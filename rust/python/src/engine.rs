//! A loaded model.

use std::path::PathBuf;

use citric_engine::{Params, Settings, Speculate};
use citric_model::{Info, Options};
use numpy::{IntoPyArray, PyArray1, PyArray2, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use pythonize::pythonize;

use crate::arguments::{self, Int, count, optional_count, optional_positive};
use crate::checkpoint::Checkpoint;
use crate::errors::raise;
use crate::exit::call_python;
use crate::grammar::Grammar;
use crate::relay::Callbacks;
use crate::request::{Request, Scoring};
use crate::waiting::answer;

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
        seed_prompts=None, progress=None,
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
        seed_prompts: Option<Bound<'py, PyAny>>,
        progress: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        let options = Options {
            cache_dir,
            sketch_candidates: optional_positive("sketch_candidates", sketch_candidates)?,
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
                let options = Options { seed_prompts: &|| line.seed_prompts(), ..options };
                let progress = |stage: &str, done, total| line.progress(stage, done, total);
                citric_engine::Engine::load(&checkpoint.0, &options, &settings, &progress)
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

    #[pyo3(signature = (
        prompt, *, max_tokens=128, temperature=0.7, top_k=40, top_p=1.0, min_p=0.0,
        repetition_penalty=1.0, repetition_window=None, presence_penalty=0.0,
        frequency_penalty=0.0, logit_bias=None, seed=None, stop_tokens=None, logprobs=None,
        first_logits=0, speculate=None, prefix_cache=true, exact_head=false, grammar=None,
    ))]
    #[expect(clippy::too_many_arguments)]
    fn submit(
        slf: &Bound<Self>,
        prompt: Vec<Int>,
        max_tokens: Int,
        temperature: f32,
        top_k: Int,
        top_p: f32,
        min_p: f32,
        repetition_penalty: f32,
        repetition_window: Option<Int>,
        presence_penalty: f32,
        frequency_penalty: f32,
        logit_bias: Option<Bound<PyMapping>>,
        seed: Option<Int>,
        stop_tokens: Option<Vec<Int>>,
        logprobs: Option<Int>,
        first_logits: Int,
        speculate: Option<Int>,
        prefix_cache: bool,
        exact_head: bool,
        grammar: Option<&Grammar>,
    ) -> PyResult<Request> {
        let this = slf.get();
        let biases = logit_bias.map(|biases| biases.items()?.extract()).transpose()?;
        let (biased, biases): (Vec<Int>, Vec<f32>) =
            biases.into_iter().flat_map(Vec::<(Int, f32)>::into_iter).unzip();
        let params = Params {
            max_tokens: count("max_tokens", max_tokens)?,
            temperature,
            top_k: count("top_k", top_k)?,
            top_p,
            min_p,
            repetition_penalty,
            repetition_window: optional_count("repetition_window", repetition_window)?,
            presence_penalty,
            frequency_penalty,
            logit_bias: this.tokens("logit_bias", biased)?.into_iter().zip(biases).collect(),
            seed: seed.map(arguments::seed).transpose()?,
            stop_tokens: this.tokens("stop_tokens", stop_tokens.unwrap_or_default())?,
            logprobs: optional_count("logprobs", logprobs)?,
            first_logits: count("first_logits", first_logits)?,
            speculate: optional_count("speculate", speculate)?
                .map_or(Speculate::Auto, Speculate::Fixed),
            prefix_cache,
            exact_head,
            grammar: grammar.map(|grammar| grammar.0.clone()),
        };
        let request = this.engine.submit(this.prompt(prompt)?, params).map_err(raise)?;
        Ok(Request::new(request, logprobs.is_some(), slf.clone().unbind()))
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
