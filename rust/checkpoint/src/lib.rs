//! Turns the files that models come in into one [`Config`] and one set of [`Weights`].
//!
//! `read` parses the files, `bind` gives each tensor its place in the types of `model`, and `tensor`
//! decodes the values. `pack` reduces floats to the formats of `citric-formats`, keeping the result
//! in the [`cache`].

#![deny(unsafe_code)]

mod bind;
pub mod cache;
mod checkpoint;
mod error;
mod model;
mod pack;
mod progress;
mod read;
mod summary;
mod tensor;
#[cfg(test)]
mod testing;

pub use checkpoint::Checkpoint;
pub use error::Error;
use error::Result;
pub use model::config::{Activation, Config, LayerConfig, TokenRounding};
pub use model::role::{Projection, Role};
pub use model::weights::{
    Attention, Ffn, KeyValue, Layer, Linear, Mixer, Mlp, Norm, PerLayerGate, PerLayerInputs,
    Weights,
};
pub use pack::{Calibration, Importance, Precision};
pub use progress::{Progress, report};
pub use read::fields::Metadata;
pub use read::gguf::{END_TOKENS, gguf_metadata};
pub use read::support::check_support;
pub use summary::{StoredType, Summary};
pub use tensor::Tensor;
