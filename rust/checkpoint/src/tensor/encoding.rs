//! The ways in which files store numbers.

use citric_formats::{Format, Levels, Trellis};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "these are the names that everyone knows")]
pub enum Encoding {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    IQ4_NL,
    IQ4_XS,
    IQ3_S,
    IQ3_XXS,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ1_M,
    IQ1_S,
    MXFP4,
    /// MXFP4's codes as safetensors hold them: neighbours share a byte, and the scales lie apart.
    Fp4Pairs,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    TQ1_0,
    TQ2_0,
    I2_S,
    Q1_0,
    Q2_0,
    /// Q2_0 as Ternary-Bonsai first had it, with blocks twice as long.
    Q2_0_G128,
    /// The same blocks under an id of their own.
    PQ2_0,
    /// TQ1_0's digits, in blocks of 128.
    PTQ1_0,
    /// Five base-3 digits a byte.
    Trit5,
    /// A signed byte for each ternary weight.
    Trit8,
    /// BitNet's four rows a byte.
    BitNet2,
    /// Five base-3 digits a byte, afresh in each group of columns.
    Qtea,
    /// For each block, a word for each bit of its codes.
    Trellis(Trellis),
}

impl Encoding {
    /// The weights and the bytes in one block.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::IQ4_XS => (256, 136),
            Self::IQ3_S => (256, 110),
            Self::IQ3_XXS => (256, 98),
            Self::IQ2_S => (256, 82),
            Self::IQ2_XS => (256, 74),
            Self::IQ2_XXS => (256, 66),
            Self::IQ1_M => (256, 56),
            Self::IQ1_S => (256, 50),
            Self::MXFP4 => (32, 17),
            Self::Fp4Pairs => (32, 16),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::TQ1_0 => (256, 54),
            Self::TQ2_0 => (256, 66),
            Self::I2_S => (32, 8),
            Self::Q1_0 => (128, 18),
            Self::Q2_0 => (64, 18),
            Self::Q2_0_G128 | Self::PQ2_0 => (128, 34),
            Self::PTQ1_0 => (128, 28),
            Self::Trit5 => (5, 1),
            Self::Qtea => (128, 26),
            Self::Trellis(trellis) => (32, 4 * trellis.bits()),
            Self::Trit8 | Self::BitNet2 => (1, 1),
        }
    }

    pub const fn row_bytes(self, cols: usize) -> usize {
        let (weights, bytes) = self.block();
        cols.div_ceil(weights) * bytes
    }

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// A format that holds the values exactly, if any does. A survey may find a narrower one.
    pub const fn format(self) -> Option<Format> {
        Some(match self {
            Self::F32 | Self::F16 | Self::BF16 => return None,
            // Its format depends on the tensors beside it.
            Self::Qtea => return None,
            Self::Q4_0 => Format::Q4,
            Self::Q5_0 => Format::Q5,
            Self::Q8_0 => Format::Q8,
            Self::Q4_1 => Format::Q4Min,
            Self::Q5_1 => Format::Q5Min,
            Self::Q2_K => Format::Q2Affine,
            Self::Q4_K => Format::Q4Affine,
            Self::Q5_K => Format::Q5Affine,
            Self::Q3_K => Format::Q3,
            Self::Q6_K => Format::Q6,
            Self::Trellis(trellis) => Format::Trellis(trellis),
            Self::IQ4_NL => Format::Iq4,
            Self::MXFP4 | Self::Fp4Pairs => Format::Fp4,
            Self::IQ4_XS => Format::Table4(Levels::Iq4),
            Self::IQ3_S => Format::Table4(Levels::Iq3S),
            Self::IQ3_XXS => Format::Table4(Levels::Iq3Xxs),
            Self::IQ2_S | Self::IQ2_XS | Self::IQ2_XXS => Format::Table3(Levels::Iq2),
            Self::IQ1_M | Self::IQ1_S => Format::Table3(Levels::Iq1),
            Self::TQ1_0
            | Self::TQ2_0
            | Self::Q1_0
            | Self::Q2_0
            | Self::Q2_0_G128
            | Self::PQ2_0
            | Self::PTQ1_0 => Format::Ternary { group: Some(self.block().0) },
            Self::I2_S | Self::Trit5 | Self::Trit8 | Self::BitNet2 => {
                Format::Ternary { group: None }
            }
        })
    }

    /// Whether the type indexes a codebook. No format does, so it grows in memory.
    pub const fn is_widened(self) -> bool {
        use Encoding::*;
        matches!(self, IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_M | IQ1_S)
    }

    pub fn name(self) -> String {
        match self {
            Self::Q2_0_G128 => "Q2_0".into(),
            Self::Fp4Pairs => "MXFP4".into(),
            Self::Trit5 => "trit5".into(),
            Self::Qtea => "QTEA".into(),
            Self::Trellis(trellis) => format!("trellis{}", trellis.bits()),
            Self::Trit8 => "ternary int8".into(),
            Self::BitNet2 => "BitNet 2-bit".into(),
            _ => format!("{self:?}"),
        }
    }
}
