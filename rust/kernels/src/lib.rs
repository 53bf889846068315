//! The arithmetic of a transformer, for each instruction set.
//!
//! Every kernel is written once, over the [`Simd`](simd::Simd) trait, and an [`Isa`] picks its
//! instance at run time. Each output has one order of summation, whatever the tile it is computed
//! in, so results never depend on the batch or on how work is split among threads.
//!
//! `docs/architecture.md` has a glossary of the words used here: strip, panel, unit, quad and others.

// Register tiles are indexed by constants, to be unrolled.
#![allow(clippy::needless_range_loop)]

/// Repeats `$body` for each listed value of `$name`, so that what depends on it is folded.
macro_rules! unroll {
    ($name:ident in [$($value:literal),*] $(if < $limit:expr,)? $body:block) => {
        unroll!(@each $name [$($value),*] (usize::MAX $(& $limit)?) $body)
    };
    (@each $name:ident [$($value:literal),*] $limit:tt $body:block) => {
        $(if const { $value < $limit } {
            let $name: usize = $value;
            $body
        })*
    };
}

#[macro_use]
mod isa;

mod arch;
pub mod attention;
mod block;
pub mod check;
mod codes;
pub mod delta;
mod elementwise;
mod floats;
mod inputs;
pub mod limits;
pub mod matrix;
pub mod nibbles;
mod rotation;
pub mod signs;
mod simd;
mod trellis;

pub use elementwise::Activation;
pub use floats::Floats;
pub use inputs::{Inputs, Rounding};
pub use isa::{Isa, IsaError};
