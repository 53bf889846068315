//! Reading, writing and mapping files.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;

use memmap2::Mmap;

pub use system::*;

#[cfg(unix)]
mod system {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    /// Fills `bytes`. Several threads may read one file at once.
    pub fn read_at(file: &File, at: u64, bytes: &mut [u8]) -> io::Result<()> {
        file.read_exact_at(bytes, at)
    }

    /// Writes all of `bytes`. Several threads may write one file at once.
    pub fn write_at(file: &File, at: u64, bytes: &[u8]) -> io::Result<()> {
        file.write_all_at(bytes, at)
    }

    /// Numbers that change when the file does, even if its modification time is put back.
    pub fn file_times(stat: &Metadata) -> [i64; 4] {
        [stat.mtime(), stat.mtime_nsec(), stat.ctime(), stat.ctime_nsec()]
    }

    /// Takes pages out of the resident set, if the system allows.
    ///
    /// # Safety
    /// `map` is a shared mapping of a file, so that they come back with the same contents.
    pub unsafe fn release_mapped(map: &Mmap, range: Range<usize>) {
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the caller's duty.
        let _ = unsafe { map.unchecked_advise_range(advice, range.start, range.len()) };
    }
}

#[cfg(windows)]
mod system {
    use std::os::windows::fs::{FileExt, MetadataExt};

    use super::*;

    pub fn read_at(file: &File, mut at: u64, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match file.seek_read(bytes, at)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                read => (at, bytes) = (at + read as u64, &mut bytes[read..]),
            }
        }
        Ok(())
    }

    pub fn write_at(file: &File, mut at: u64, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match file.seek_write(bytes, at)? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => (at, bytes) = (at + written as u64, &bytes[written..]),
            }
        }
        Ok(())
    }

    pub fn file_times(stat: &Metadata) -> [i64; 4] {
        [stat.last_write_time() as i64, 0, stat.creation_time() as i64, 0]
    }

    /// # Safety
    /// None is needed here: Windows trims the resident set by itself.
    pub unsafe fn release_mapped(_: &Mmap, _: Range<usize>) {}
}
