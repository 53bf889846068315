//! Telling the caller how far a load has come.

use std::ops::ControlFlow;

use citric_checkpoint::Progress;

use crate::Error;

/// Tells `progress`, which may end the load.
pub fn report(progress: &Progress, stage: &str, done: usize, total: usize) -> Result<(), Error> {
    match progress(stage, done as u64, total as u64) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(citric_checkpoint::Error::Interrupted.into()),
    }
}
