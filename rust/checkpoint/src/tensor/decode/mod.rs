//! One row of stored bytes to codes or floats.

mod bits;
mod floats;
pub mod ggml;
pub mod qtea;
pub mod trits;

pub use floats::floats;
