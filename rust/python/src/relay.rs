//! Long work on another thread, so that the caller's is free for callbacks and Ctrl-C.

use std::ops::ControlFlow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;

use citric_engine::Error;
use citric_model::Product;
use numpy::PyReadonlyArray2;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::arrays::{contents, filled};
use crate::errors::raise;
use crate::exit::call_python;
use crate::matrix::Matrix;
use crate::waiting::SIGNAL_INTERVAL;

#[derive(Default)]
pub struct Callbacks<'py> {
    pub progress: Option<Bound<'py, PyAny>>,
    pub seed_prompts: Option<Bound<'py, PyAny>>,
    pub multiply: Option<Bound<'py, PyAny>>,
}

/// What the working thread wants of Python.
enum Call {
    Progress(String, u64, u64),
    Note(String, Sender<()>),
    SeedPrompts(Sender<Vec<Vec<u32>>>),
    Multiply(Product, Sender<Product>),
}

/// The working thread's way to the callbacks.
pub struct Relay<'a> {
    calls: Sender<Call>,
    abandoned: &'a AtomicBool,
    seed_prompts: OnceLock<Vec<Vec<u32>>>,
}

impl Relay<'_> {
    pub fn progress(&self, stage: &str, done: u64, total: u64) -> ControlFlow<()> {
        let _ = self.calls.send(Call::Progress(stage.into(), done, total));
        self.should_continue()
    }

    /// Returns once the note is logged.
    pub fn note(&self, text: &str) {
        self.ask(|done| Call::Note(text.into(), done))
    }

    /// If the callback raises, the next report of progress ends the work before it can cache
    /// anything that was made without the prompts.
    pub fn seed_prompts(&self) -> Vec<Vec<u32>> {
        self.seed_prompts.get_or_init(|| self.ask(Call::SeedPrompts)).clone()
    }

    pub fn multiply(&self, product: &mut Product) -> ControlFlow<()> {
        *product = self.ask(|answer| Call::Multiply(std::mem::take(product), answer));
        self.should_continue()
    }

    fn ask<T: Default>(&self, call: impl FnOnce(Sender<T>) -> Call) -> T {
        let (answer, answered) = mpsc::channel();
        let _ = self.calls.send(call(answer));
        answered.recv().unwrap_or_else(|_| {
            self.abandoned.store(true, Ordering::Relaxed);
            T::default()
        })
    }

    fn should_continue(&self) -> ControlFlow<()> {
        match self.abandoned.load(Ordering::Relaxed) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }
}

impl Callbacks<'_> {
    /// Answers `work`'s calls until it ends. An exception, from a callback or a signal, stops it.
    pub fn serve<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&Relay) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let (calls, mut inbox) = mpsc::channel();
        let abandoned = &AtomicBool::new(false);
        thread::scope(|scope| {
            let worker = thread::Builder::new().name("citric-work".into());
            let worker = worker.spawn_scoped(scope, move || {
                work(&Relay { calls, abandoned, seed_prompts: OnceLock::new() })
            });
            let worker = worker.map_err(|error| raise(Error::Threads(error.to_string())))?;
            let mut serve = || loop {
                let inbox = &mut inbox;
                match py.detach(move || inbox.recv_timeout(SIGNAL_INTERVAL)) {
                    Ok(call) => call_python(py, || self.answer(py, call))?,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return PyResult::Ok(()),
                }
                py.check_signals()?;
            };
            let served = serve();
            abandoned.fetch_or(served.is_err(), Ordering::Relaxed);
            drop(inbox);
            let result = py.detach(|| worker.join());
            served?;
            result
                .unwrap_or_else(|_| Err(Error::Panic("while reading a model".into())))
                .map_err(raise)
        })
    }

    fn answer(&self, py: Python, call: Call) -> PyResult<()> {
        match call {
            Call::Progress(stage, done, total) => {
                if let Some(progress) = &self.progress {
                    progress.call1((stage, done, total))?;
                }
            }
            Call::Note(text, done) => {
                let logger = py.import("logging")?.call_method1("getLogger", ("citric_rs",))?;
                logger.call_method1("warning", ("%s", text))?;
                let _ = done.send(());
            }
            Call::SeedPrompts(answer) => {
                let prompts = self.seed_prompts.as_ref().map(|prompts| prompts.call0()?.extract());
                let _ = answer.send(prompts.transpose()?.unwrap_or_default());
            }
            Call::Multiply(mut product, answer) => {
                if let Some(multiply) = &self.multiply {
                    multiply_in_python(multiply, &mut product)?;
                    let _ = answer.send(product);
                }
            }
        }
        Ok(())
    }
}

fn multiply_in_python(multiply: &Bound<PyAny>, product: &mut Product) -> PyResult<()> {
    let (tokens, cols) = (product.inputs.len(), product.inputs.width());
    let inputs = filled(multiply.py(), [tokens, cols], |copy| {
        copy.copy_from_slice(product.inputs.values())
    })?;
    let matrices: Vec<_> =
        product.matrices.iter().map(|(role, tensor)| Matrix::new(Some(*role), tensor)).collect();
    let mut results = multiply.call1((matrices, inputs))?.try_iter()?;
    for index in 0..product.matrices.len() {
        let missing = || PyValueError::new_err("multiply must give a result for each matrix");
        let result: PyReadonlyArray2<f32> = results.next().ok_or_else(missing)??.extract()?;
        product.answer(index, contents(&result, [tokens, product.matrices[index].1.rows()])?);
    }
    Ok(())
}
