//! Turns the files that models come in into one [`Config`] and one set of [`Weights`].
//!
//! `hf`, `gguf` and `converted` each read a kind of file into named tensors, a config and a `Layout`
//! that says which to expect. `bind` gives each tensor its place, and `pack` reduces floats to the
//! formats of `citric-formats`, keeping the result in the [`cache`].

#![deny(unsafe_code)]

mod bind;
pub mod cache;
mod checkpoint;
mod config;
mod converted;
mod decode;
mod encoding;
mod error;
mod fields;
mod forms;
mod gguf;
mod hf;
mod layout;
#[allow(unsafe_code)]
mod mapping;
mod pack;
mod rope;
mod safetensors;
mod source;
mod summary;
mod support;
mod tensor;
#[cfg(test)]
mod testing;
mod weights;

use std::ops::ControlFlow;

pub use checkpoint::Checkpoint;
pub use config::{Activation, Config, LayerConfig, TokenRounding};
pub use error::Error;
pub use gguf::{END_TOKENS, gguf_metadata};
pub use pack::{Calibration, Importance, Precision};
pub use summary::{StoredType, Summary};
pub use support::check_support;
pub use tensor::Tensor;
pub use weights::{Layer, Linear, Norm, PerLayerGate, PerLayerInputs, Weights};

/// A GGUF file's keys and values.
pub type Metadata = serde_json::Map<String, serde_json::Value>;

/// Hears a stage's name, the work done and the work in all. `Break` ends the load.
pub type Progress<'a> = dyn Fn(&str, u64, u64) -> ControlFlow<()> + Sync + 'a;

type Result<T, E = Error> = std::result::Result<T, E>;

fn report(progress: &Progress, stage: &str, done: usize, total: usize) -> Result<()> {
    match progress(stage, done as u64, total as u64) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(Error::Interrupted),
    }
}
