//! The rows of a matrix that one item of work multiplies.

/// Rows in a strip. A matrix is padded to whole strips.
pub const STRIP: usize = 32;

/// One token's results for a strip.
pub type Strip = [f32; STRIP];

/// A strip, or only a half of it, for a team that is short of items. The other half's sums are arbitrary.
#[derive(Clone, Copy)]
pub struct Piece {
    pub strip: usize,
    /// 0 or 1. It saves work only for one token.
    pub half: Option<usize>,
}

impl From<usize> for Piece {
    fn from(strip: usize) -> Self {
        Self { strip, half: None }
    }
}
