//! One row of stored bytes to codes or floats.

mod bits;
mod codebooks;
mod floats;
pub mod ggml;
mod lattice;
pub mod qtea;
pub mod trellis;
pub mod trits;

pub use floats::floats;
