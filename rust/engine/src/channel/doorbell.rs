//! Waiting for many requests at once.

use std::collections::BTreeSet;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::Error;
use crate::fork::Owner;
use crate::sync::{lock, lock_when};

/// Tells one thread or event loop which of its requests have news.
pub struct Doorbell {
    keys: Mutex<BTreeSet<u64>>,
    rung: Condvar,
    /// Holds one byte exactly while there are keys, so neither end ever blocks.
    pipe: (PipeReader, PipeWriter),
    owner: Owner,
}

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            keys: Mutex::default(),
            rung: Condvar::new(),
            pipe: io::pipe()?,
            owner: Owner::current(),
        })
    }

    /// Takes the pending keys; `None` if there are none within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Option<Vec<u64>>, Error> {
        self.owner.check()?;
        let mut keys = lock_when(&self.keys, &self.rung, timeout, |keys| !keys.is_empty());
        if keys.is_empty() {
            return Ok(None);
        }
        // This fails only if the caller closed the descriptor, and then nobody polls it.
        let _ = (&self.pipe.0).read_exact(&mut [0]);
        Ok(Some(std::mem::take(&mut *keys).into_iter().collect()))
    }

    pub(crate) fn ring(&self, key: u64) {
        let mut keys = lock(&self.keys);
        if keys.is_empty() {
            let _ = (&self.pipe.1).write_all(&[0]);
        }
        keys.insert(key);
        self.rung.notify_all();
    }
}

/// The descriptor is readable while keys are pending.
#[cfg(unix)]
impl std::os::fd::AsRawFd for Doorbell {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        self.pipe.0.as_raw_fd()
    }
}
