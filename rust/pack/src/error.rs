use std::io;
use std::path::PathBuf;

use citric_kernels::matrix::MAX_COLS;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] citric_checkpoint::Error),
    #[error(
        "cannot write to the cache folder {}: {cause}; set CITRIC_CACHE to a writable folder with free space",
        folder.display()
    )]
    Cache { folder: PathBuf, cause: io::Error },
    #[error("tensor `{name}` has {cols} columns, and at most {MAX_COLS} are supported")]
    TooWide { name: String, cols: usize },
    #[error("loading was interrupted")]
    Interrupted,
}
