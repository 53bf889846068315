//! The parts of a layer: a file for each mixer and each feed-forward network.

pub mod attention;
pub mod convolution;
pub mod delta_net;
pub mod experts;
pub mod mlp;
pub mod per_layer;
mod rope;
mod router;
mod scratch;
mod spreading;
mod tiles;

pub use scratch::Scratch;
