//! From hidden states to logits: all of them exactly, or the few that matter by way of a sketch.

mod build;
mod exact;
mod rotation;
mod selection;
mod sketch;
mod stored;

pub(crate) use build::build_sketch;
pub(crate) use exact::ExactHead;
pub(crate) use sketch::SketchHead;
pub(crate) use stored::SKETCH_NAME;

/// The largest `top_k` that a shortlist can be trusted to hold.
pub const MAX_SHORTLIST_TOP_K: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

pub struct Query<'a> {
    /// Which of the step's outputs.
    pub output: usize,
    /// Tokens whose logits the caller will alter. They are always listed, and do not use up the
    /// sketch's share.
    pub include: &'a [u32],
}
