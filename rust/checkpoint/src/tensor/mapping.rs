//! Read-only views of mapped files.

use std::fs::{self, File};
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use citric_pool::platform;
use memmap2::Mmap;

/// A fault maps its neighbours too, as far as one huge page.
const FAULT_REACH: usize = 2 << 20;

/// Part of a mapped file, which stays mapped while any part of it is held.
#[derive(Clone, Debug)]
pub struct Bytes {
    file: Arc<File>,
    map: Arc<Mmap>,
    range: Range<usize>,
}

impl Bytes {
    pub fn map(path: &Path) -> io::Result<Self> {
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        let file = File::open(path)?;
        // SAFETY: the file must not change while it is mapped. Our cache files are replaced by
        // renaming and never rewritten; for a model's own files the manual asks the same.
        let map = unsafe { Mmap::map(&file)? };
        Ok(Self { range: 0..map.len(), map: Arc::new(map), file: Arc::new(file) })
    }

    /// `len` bytes from `start`, if they lie within this view.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let start = self.range.start.checked_add(start)?;
        let end = start.checked_add(len).filter(|&end| end <= self.range.end)?;
        Some(Self { range: start..end, ..self.clone() })
    }

    /// The file that is mapped, even if its name has since been given to another.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// For bytes that will be streamed through many times.
    pub fn ask_for_huge_pages(&self) {
        platform::ask_for_huge_file_pages(&self.map);
    }

    /// Reads the whole file in, and keeps it in memory if the system allows.
    pub fn hold_in_memory(&self) {
        platform::hold_in_memory(&self.map);
    }

    /// Where the view lies in its file.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Takes the pages out of the resident set. They come back when they are next read.
    pub fn release(&self) {
        let start = self.range.start / FAULT_REACH * FAULT_REACH;
        let end = self.range.end.next_multiple_of(FAULT_REACH).min(self.map.len());
        // SAFETY: `Mmap::map` made a shared mapping of a file.
        unsafe { platform::release_mapped(&self.map, start..end) };
    }

    /// Copies bytes from the file itself, which maps no page.
    pub fn read(&self, start: usize, out: &mut [u8]) -> io::Result<()> {
        assert!(start + out.len() <= self.range.len());
        platform::read_at(&self.file, (self.range.start + start) as u64, out)
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}
