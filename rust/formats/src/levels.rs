//! The tables of the formats whose codes stand for unevenly spaced values.

/// Named after the GGML types that use them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    Iq4,
    /// A 4-bit float, doubled.
    Fp4,
    Iq3S,
    Iq3Xxs,
    Iq2,
    /// -1, 0 and 1, each moved up or down by an eighth, in eighths.
    Iq1,
}

impl Levels {
    /// What each code stands for. In `Fp4` and the IQ3 tables, a code's fourth bit is its sign. In
    /// `Iq2` and `Iq1`, which have codes below 8, that is the third.
    pub const fn values(self) -> [i8; 16] {
        match self {
            Self::Iq4 => [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
            Self::Fp4 => [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12],
            Self::Iq3S => [1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15],
            Self::Iq3Xxs => [4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62],
            Self::Iq2 => [8, 25, 43, 0, -8, -25, -43, 0, 0, 0, 0, 0, 0, 0, 0, 0],
            Self::Iq1 => [-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        }
    }
}
