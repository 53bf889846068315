//! Rounds a checkpoint's floats to the kernels' formats at first load, and caches the result.
//!
//! [`find_weights`] gives the cached weights, or else a [`Plan`]. The caller then drives each step:
//! it rounds, runs the model to measure which inputs matter, refines, and finishes the file.
//! [`summarize`] tells from the headers alone how large the result will be.

#![forbid(unsafe_code)]

mod blob;
mod cache;
pub mod encode;
mod error;
mod feedback;
mod matrix;
mod moments;
mod packing;
mod policy;
mod progress;
mod quantize;
mod rotation;
mod sizes;
mod stamp;
mod summary;
mod ternary;
#[cfg(test)]
mod testing;
pub mod viterbi;

pub use blob::{Blob, BlobWriter};
pub use cache::{CacheFile, Claim, Lookup};
pub use error::Error;
pub use matrix::rows_as_q8_0;
pub use moments::Moments;
pub use packing::{Importance, Packing, Plan, Request, find_weights, unrounded_weights};
pub use policy::Precision;
pub use progress::{Progress, report};
pub use quantize::largest_magnitude;
pub use sizes::layout;
pub use summary::{StoredType, Summary, summarize};
