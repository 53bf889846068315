//! Whether a model can run here, judged before its weights are downloaded.

use crate::read::{gguf, hf};
use crate::{Error, Result};

/// Fails if `start` shows a family or a feature that is not supported. It is a whole `config.json`,
/// or the first bytes of a GGUF file. Any other fault is left for the opening of the model to find.
pub fn check_support(start: &[u8]) -> Result<()> {
    let checked =
        if start.starts_with(gguf::MAGIC) { gguf::check_start(start) } else { hf::check(start) };
    match checked {
        Err(error @ Error::Unsupported { .. }) => Err(error),
        _ => Ok(()),
    }
}
