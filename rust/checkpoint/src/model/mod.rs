//! What a model is, whichever kind of file it came in.

pub mod config;
pub mod families;
pub mod family;
pub mod layout;
pub mod names;
pub mod role;
pub mod rope;
mod visit;
pub mod weights;
