//! Locking for state that is whole between any two statements, so that poison means nothing.
//!
//! These are the standard library's locks because they keep no global table that a fork could
//! catch half-written.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks `mutex` once `ready` holds or `timeout` has passed.
pub(crate) fn lock_when<'a, T>(
    mutex: &'a Mutex<T>,
    signal: &Condvar,
    timeout: Duration,
    ready: impl Fn(&T) -> bool,
) -> MutexGuard<'a, T> {
    let waited = signal.wait_timeout_while(lock(mutex), timeout, |state| !ready(state));
    waited.unwrap_or_else(PoisonError::into_inner).0
}
