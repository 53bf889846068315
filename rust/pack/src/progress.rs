//! How long work tells its caller how far it is, and learns whether to go on.

use std::ops::ControlFlow;

use crate::error::{Error, Result};

/// Receives a stage's name, the work done and the work in all. `Break` ends the load.
pub type Progress<'a> = dyn Fn(&str, u64, u64) -> ControlFlow<()> + Sync + 'a;

/// Calls `progress`, and turns its `Break` into [`Error::Interrupted`].
pub fn report(progress: &Progress, stage: &str, done: usize, total: usize) -> Result<()> {
    match progress(stage, done as u64, total as u64) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(Error::Interrupted),
    }
}
