//! Turns requests into steps of a model: continuous batching, the KV cache's books, prefix reuse,
//! drafting and sampling.
//!
//! A request's tokens depend on its prompt, parameters and seed alone. Everything else in this
//! crate decides only when a row is computed, never what comes of it.

#![forbid(unsafe_code)]

pub mod backend;
mod cache;
mod comparison;
mod doorbell;
mod draft;
mod driver;
mod engine;
mod error;
mod evaluation;
mod generation;
mod grammar;
mod head;
mod limits;
mod params;
mod pending;
mod process;
mod request;
mod sampling;
mod scheduler;
mod sequence;
mod stepper;
mod sync;
mod workers;

pub use comparison::HeadComparison;
pub use doorbell::Doorbell;
pub use engine::Engine;
pub use error::Error;
pub use grammar::{Grammar, Vocabulary};
pub use limits::Limits;
pub use params::{MAX_DRAFT, Params, Settings, Speculate};
pub use pending::Pending;
pub use request::{Finish, Logprobs, Request, Stats, Update};
pub use sampling::Work;
pub use scheduler::Usage;
