//! Turns requests into steps of a model: continuous batching, the KV cache's books, prefix reuse,
//! drafting and sampling.
//!
//! A request's tokens depend on its prompt, parameters and seed alone. Everything else in this
//! crate decides only when a row is computed, never what comes of it.

#![forbid(unsafe_code)]

pub mod backend;
mod cache;
mod channel;
mod draft;
mod driver;
mod engine;
mod error;
mod fork;
mod grammar;
mod head;
mod limits;
mod params;
mod sampling;
mod step;
mod sync;

pub use channel::doorbell::Doorbell;
pub use channel::pending::Pending;
pub use channel::request::{Finish, Request, Stats, Update};
pub use engine::Engine;
pub use error::Error;
pub use grammar::{Grammar, Vocabulary};
pub use limits::Limits;
pub use params::{MAX_DRAFT, Params, Settings, Speculate};
pub use sampling::{Logprobs, Work};
pub use step::comparison::HeadComparison;
pub use step::scheduler::Usage;
