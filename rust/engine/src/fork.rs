//! Noticing a fork.

use crate::Error;

/// The process that made an object.
///
/// A forked child has none of the engine's threads, and may inherit a lock that one of them held.
/// So every handle checks its owner before it touches a lock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner(u32);

impl Owner {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    pub fn check(self) -> Result<(), Error> {
        if self.0 == std::process::id() { Ok(()) } else { Err(Error::Forked) }
    }
}
