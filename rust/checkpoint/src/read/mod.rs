//! Reads each kind of file into named tensors, a config and a `Layout` that says which to expect.

pub mod checks;
pub mod config;
pub mod converted;
pub mod fields;
mod fused;
pub mod gguf;
pub mod hf;
pub mod multi_token;
pub mod safetensors;
pub mod source;
pub mod support;
