//! Turns the files that models come in into one [`Config`] and one set of [`Weights`].
//!
//! `read` parses the files, `bind` gives each tensor its place in the types of `model`, and `tensor`
//! decodes the values.

#![deny(unsafe_code)]

mod bind;
mod checkpoint;
mod error;
mod model;
mod read;
mod tensor;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

pub use bind::forms::FormReader;
pub use checkpoint::Checkpoint;
pub use error::Error;
use error::Result;
pub use model::config::{
    Activation, ClustersConfig, Config, DeltaNetConfig, DraftHeadKind, ExpertsConfig, LayerConfig,
    MixerKind, QueryGrowth, Scores, TokenRounding,
};
pub use model::role::{Projection, Role};
pub use model::rope::Rope;
pub use model::weights::{
    Attention, Bridge, Clusters, Convolution, DeltaNet, Expert, Experts, Ffn, HeadOrder, KeyValue,
    Layer, Linear, Mixer, Mlp, Norm, PerLayerGate, PerLayerInputs, Router, Weights,
};
pub use read::fields::Metadata;
pub use read::gguf::{END_TOKENS, gguf_metadata};
pub use read::safetensors::float_tensors;
pub use read::support::check_support;
pub use tensor::Tensor;
pub use tensor::encoding::Encoding;
pub use tensor::form::Form;

/// Safetensors files that are not models, such as those of the cache.
pub mod raw {
    pub use crate::read::safetensors::{Declaration, read as read_safetensors};
    pub use crate::read::source::Entries;
    pub use crate::tensor::mapping::Bytes;
}
