//! From hidden states to logits: all of them exactly, or the few that matter by way of a sketch.
//!
//! A sketch knows each row of the head in three ways, each dearer and closer than the one before:
//!
//! | Stage   | Reads                    | Gives                 |
//! |---------|--------------------------|-----------------------|
//! | scan    | a bit a weight, all rows | a bound on each logit |
//! | refine  | four bits, chosen rows   | a tighter bound       |
//! | rescore | the head's chosen rows   | the exact logit       |
//!
//! Which rows to choose is the sampler's business.

mod basis;
mod build;
mod check;
mod exact;
mod record;
mod rotation;
mod sketch;
mod states;
mod stored;

pub(crate) use build::build_sketch;
pub(crate) use check::Check;
pub(crate) use exact::ExactHead;
pub(crate) use sketch::SketchHead;
pub use sketch::{Costs, Rescorer};
pub(crate) use states::sample_states;
pub(crate) use stored::RECIPE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub token: u32,
    /// Or a bound on it, until the token is rescored.
    pub logit: f32,
}
