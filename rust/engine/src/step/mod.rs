//! What happens on the engine thread: which rows a step computes, and what becomes of them.

pub(crate) mod comparison;
pub(crate) mod evaluation;
pub(crate) mod generation;
pub(crate) mod scheduler;
pub(crate) mod sequence;
pub(crate) mod stepper;
