//! Loads on another thread, so that the caller's is free for callbacks and Ctrl-C.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;

use citric_checkpoint::Checkpoint;
use citric_engine::{Engine, Error, Settings};
use citric_model::{Info, Options};
use pyo3::prelude::*;

use crate::errors::raise;
use crate::waiting::SIGNAL_INTERVAL;

pub struct Callbacks<'py> {
    pub progress: Option<Bound<'py, PyAny>>,
    pub seed_prompts: Option<Bound<'py, PyAny>>,
}

/// What the loading thread wants of Python.
enum Call {
    Progress(String, u64, u64),
    SeedPrompts(Sender<Vec<Vec<u32>>>),
}

pub fn load(
    py: Python,
    checkpoint: &Checkpoint,
    options: Options,
    settings: &Settings,
    callbacks: &Callbacks,
) -> PyResult<(Engine, Info)> {
    let (calls, mut inbox) = mpsc::channel();
    let abandoned = &AtomicBool::new(false);
    let load = move || {
        let progress = |stage: &str, done, total| {
            let _ = calls.send(Call::Progress(stage.into(), done, total));
            if abandoned.load(Ordering::Relaxed) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        // If the callback raises, the next report of progress ends the load before it can cache
        // anything that was made without the prompts.
        let seed_prompts = || {
            let (answer, prompts) = mpsc::channel();
            let _ = calls.send(Call::SeedPrompts(answer));
            prompts.recv().unwrap_or_else(|_| {
                abandoned.store(true, Ordering::Relaxed);
                Vec::new()
            })
        };
        let options = Options { seed_prompts: &seed_prompts, ..options };
        Engine::load(checkpoint, &options, settings, &progress)
    };

    thread::scope(|scope| {
        let loader = thread::Builder::new().name("citric-load".into()).spawn_scoped(scope, load);
        let loader = loader.map_err(|error| raise(Error::Threads(error.to_string())))?;
        let mut serve = || loop {
            let inbox = &mut inbox;
            match py.detach(move || inbox.recv_timeout(SIGNAL_INTERVAL)) {
                Ok(call) => callbacks.answer(call)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return PyResult::Ok(()),
            }
            py.check_signals()?;
        };
        let served = serve();
        abandoned.store(served.is_err(), Ordering::Relaxed);
        drop(inbox);
        let loaded = py.detach(|| loader.join());
        served?;
        loaded.unwrap_or_else(|_| Err(Error::Panic("while loading".into()))).map_err(raise)
    })
}

impl Callbacks<'_> {
    fn answer(&self, call: Call) -> PyResult<()> {
        match call {
            Call::Progress(stage, done, total) => {
                if let Some(progress) = &self.progress {
                    progress.call1((stage, done, total))?;
                }
            }
            Call::SeedPrompts(answer) => {
                let prompts = self.seed_prompts.as_ref().map(|prompts| prompts.call0()?.extract());
                let _ = answer.send(prompts.transpose()?.unwrap_or_default());
            }
        }
        Ok(())
    }
}
