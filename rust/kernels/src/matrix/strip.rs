//! The rows of a matrix that one item of work multiplies.

/// Rows in a strip. A matrix is padded to whole strips.
pub const STRIP: usize = 32;

/// One token's results for a strip.
pub type Strip = [f32; STRIP];
