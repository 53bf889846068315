//! Where the bytes of a laid-out matrix live.

use std::ops::{Deref, Range};
use std::sync::Arc;

use citric_pack::Blob;
use citric_pool::HugeBuffer;

use crate::Error;

/// Read-only bytes, which keep alive the memory that they are a part of.
///
/// Nothing outside this file knows what kind of memory that is.
#[derive(Clone)]
pub struct Storage {
    memory: Arc<Memory>,
    range: Range<usize>,
}

enum Memory {
    /// This process's own, filled at load.
    Anonymous(HugeBuffer),
    /// A cache file, whose pages the system reads on demand and shares among processes.
    Mapped(Blob),
}

impl Storage {
    pub fn anonymous(buffer: HugeBuffer) -> Self {
        Self { range: 0..buffer.len(), memory: Arc::new(Memory::Anonymous(buffer)) }
    }

    pub fn mapped(blob: Blob) -> Self {
        Self { range: 0..blob.len(), memory: Arc::new(Memory::Mapped(blob)) }
    }

    /// Fails if something has written to the file behind the bytes.
    pub fn check(&self) -> Result<(), Error> {
        match &*self.memory {
            Memory::Mapped(blob) if blob.was_modified() => Err(Error::CacheModified),
            _ => Ok(()),
        }
    }

    /// A part of these bytes. Nothing is copied.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let (start, len) = (self.range.start + range.start, self[range].len());
        Self { memory: self.memory.clone(), range: start..start + len }
    }
}

impl Deref for Storage {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &*self.memory {
            Memory::Anonymous(buffer) => &buffer[self.range.clone()],
            Memory::Mapped(blob) => &blob[self.range.clone()],
        }
    }
}
