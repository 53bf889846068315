//! A single answer from the engine thread.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::Error;
use crate::sync::{lock, lock_when};

struct Slot<T> {
    answer: Mutex<Option<Result<T, Error>>>,
    filled: Condvar,
}

/// An answer that is being worked out. Dropping it cancels the work.
pub struct Pending<T>(Arc<Slot<T>>);

/// The engine's end. Dropped unkept, it answers [`Error::Closed`].
pub(crate) struct Promise<T>(Option<Arc<Slot<T>>>);

pub(crate) fn promise<T>() -> (Promise<T>, Pending<T>) {
    let slot = Arc::new(Slot { answer: Mutex::new(None), filled: Condvar::new() });
    (Promise(Some(slot.clone())), Pending(slot))
}

impl<T> Pending<T> {
    /// Takes the answer; `None` if it does not come within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Option<T>, Error> {
        let mut answer = lock_when(&self.0.answer, &self.0.filled, timeout, Option::is_some);
        answer.take().transpose()
    }

    /// Waits for as long as it takes.
    pub fn get(self) -> Result<T, Error> {
        loop {
            if let Some(answer) = self.wait(Duration::MAX)? {
                return Ok(answer);
            }
        }
    }
}

impl<T> Promise<T> {
    /// Gives the answer, unless one was given before.
    pub fn keep(&mut self, answer: Result<T, Error>) {
        if let Some(slot) = self.0.take() {
            *lock(&slot.answer) = Some(answer);
            slot.filled.notify_all();
        }
    }

    /// Whether someone still waits for the answer.
    pub fn is_awaited(&self) -> bool {
        self.0.as_ref().is_some_and(|slot| Arc::strong_count(slot) > 1)
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.keep(Err(Error::Closed));
    }
}
