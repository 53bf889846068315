//! What a model is, whichever kind of file it came in.

pub mod config;
pub mod layout;
pub mod role;
pub mod rope;
pub mod weights;
