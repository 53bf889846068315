//! Waiting without the GIL, and without becoming deaf to Ctrl-C.

use std::time::{Duration, Instant};

use citric_engine::{Error, Pending};
use pyo3::prelude::*;

use crate::errors::{RequestError, raise};

/// Python runs signal handlers only when asked, so a wait asks it this often.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Repeats `attempt`, which waits for as long as it is told, until it succeeds or `timeout`
/// seconds have passed.
pub fn wait<T: Send>(
    py: Python,
    timeout: Option<f64>,
    attempt: impl Fn(Duration) -> Result<Option<T>, Error> + Sync,
) -> PyResult<Option<T>> {
    if timeout.is_some_and(f64::is_nan) {
        return Err(RequestError::new_err("timeout must be a number of seconds, not NaN"));
    }
    let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
    let began = Instant::now();
    // What is there already costs no round trip of the GIL.
    let mut found = attempt(Duration::ZERO);
    while let Ok(None) = found {
        let left = timeout.unwrap_or(Duration::MAX).saturating_sub(began.elapsed());
        if left.is_zero() {
            break;
        }
        py.check_signals()?;
        found = py.detach(|| attempt(left.min(SIGNAL_INTERVAL)));
    }
    found.map_err(raise)
}

pub fn wait_for_ever<T: Send>(
    py: Python,
    attempt: impl Fn(Duration) -> Result<Option<T>, Error> + Sync,
) -> PyResult<T> {
    Ok(wait(py, None, attempt)?.expect("a wait without a timeout ends with an answer"))
}

/// An interrupt drops `pending`, which cancels its work.
pub fn answer<T: Send>(py: Python, pending: Result<Pending<T>, Error>) -> PyResult<T> {
    let pending = pending.map_err(raise)?;
    wait_for_ever(py, |timeout| pending.wait(timeout))
}
