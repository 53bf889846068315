//! Cache files that hold one run of bytes: a sketch, or a model's laid-out weights.

use std::ops::Deref;
use std::time::SystemTime;

use citric_checkpoint::raw::{Bytes, Entries};
use citric_pool::{HUGE_PAGE, Team};

use crate::cache::{CacheFile, Claim, Lookup, Writer};
use crate::error::Result;
use crate::progress::Progress;

/// The only tensor in a blob's file.
const NAME: &str = "data";

/// Cached bytes, mapped from their file and aligned to a page.
#[derive(Clone, Debug)]
pub struct Blob {
    bytes: Bytes,
    mapped_at: Option<(u64, SystemTime)>,
}

impl Blob {
    fn read(mut entries: Entries) -> Option<Self> {
        let bytes = entries.remove(NAME)?.bytes;
        Some(Self { mapped_at: size_and_time(&bytes), bytes })
    }

    pub fn hold_in_memory(&self) {
        self.bytes.hold_in_memory();
    }

    /// Whether the file was written to or cut since it was mapped. Removing or replacing it does
    /// not count, since that leaves the mapping as it was.
    pub fn was_modified(&self) -> bool {
        size_and_time(&self.bytes) != self.mapped_at
    }
}

fn size_and_time(bytes: &Bytes) -> Option<(u64, SystemTime)> {
    let stat = bytes.file().metadata().ok()?;
    Some((stat.len(), stat.modified().ok()?))
}

impl Deref for Blob {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl CacheFile {
    pub fn find_blob(self, team: &Team, progress: &Progress) -> Result<Lookup<Blob>> {
        self.find(team, progress, Blob::read)
    }
}

impl Claim {
    pub fn store_blob(self, bytes: &[u8], team: &Team) -> Result<Blob> {
        let BlobWriter { writer, .. } = self.start_blob(bytes.len())?;
        writer.write(0, bytes)?;
        writer.finish(team, Blob::read)
    }

    /// For a blob of `len` bytes that is too large to hold.
    pub fn start_blob(self, len: usize) -> Result<BlobWriter> {
        let mut writer = Writer::new(self, [NAME.into()])?;
        writer.declare(NAME, "U8", &[len, 1]);
        Ok(BlobWriter { writer, written: 0, pending: Vec::new() })
    }
}

/// Writes a blob from its start to its end. It writes whole huge pages, since the system keeps a
/// file in memory in pieces no larger than those that it was written in.
pub struct BlobWriter {
    writer: Writer,
    written: usize,
    pending: Vec<u8>,
}

impl BlobWriter {
    /// The blob's next `len` bytes, for the caller to fill.
    pub fn extend(&mut self, len: usize) -> Result<&mut [u8]> {
        let end = self.writer.data_start() + self.written + self.pending.len();
        self.flush(self.pending.len().saturating_sub(end % HUGE_PAGE))?;
        let start = self.pending.len();
        self.pending.resize(start + len, 0);
        Ok(&mut self.pending[start..])
    }

    /// Puts the file in the cache, and maps it.
    pub fn finish(mut self, team: &Team) -> Result<Blob> {
        self.flush(self.pending.len())?;
        self.writer.finish(team, Blob::read)
    }

    /// Maps the file, which is gone once the mapping is.
    pub fn for_this_process(mut self) -> Result<Blob> {
        self.flush(self.pending.len())?;
        self.writer.read_back(Blob::read)
    }

    fn flush(&mut self, len: usize) -> Result<()> {
        self.writer.write(self.written, &self.pending[..len])?;
        self.pending.drain(..len);
        self.written += len;
        Ok(())
    }
}
