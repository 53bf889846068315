//! A record that a large cache file has passed its checksum, which spares later loads the reading.
//!
//! The stamp holds the file's size and times. One of those changes with every write, whatever the
//! writer does to hide it, and a copy has others.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use citric_pool::platform;

pub struct Stamp {
    path: PathBuf,
    text: String,
    changed: [i64; 2],
}

impl Stamp {
    /// For `file` as it is now, to be kept at `path`.
    pub fn of(file: &File, path: PathBuf) -> io::Result<Self> {
        let stat = file.metadata()?;
        let times @ [_, _, seconds, nanoseconds] = platform::file_times(&stat);
        Ok(Self {
            path,
            text: format!("{} {times:?}", stat.len()),
            changed: [seconds, nanoseconds],
        })
    }

    /// File times advance in ticks, and a second write in the tick of the first would not show.
    /// So a stamp counts only if it dates from a later tick.
    pub fn is_kept(&self) -> bool {
        let is_later = |stat| platform::file_times(&stat)[..2] > self.changed[..];
        fs::read_to_string(&self.path).is_ok_and(|text| text == self.text)
            && fs::metadata(&self.path).is_ok_and(is_later)
    }

    /// A crash must not leave a stamp on bytes that never reached the disk, so they go first.
    pub fn keep(&self, file: &File) -> io::Result<()> {
        file.sync_all()?;
        fs::write(&self.path, &self.text)
    }
}
