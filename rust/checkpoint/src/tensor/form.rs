//! The forms in which packed files store a matrix, in place of its `.weight`.

use citric_formats::{Format, Trellis};

use super::encoding::Encoding;

/// A set of tensors, whose names share the matrix's stem. The cache, converted folders and QTEA's
/// checkpoints all use these; `docs/quantisation.md` specifies them.
///
/// A form's codes are a `U8` tensor, with a row for each of the matrix's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// GGML's blocks, with the last one padded.
    Q4_0,
    /// As `Q4_0`.
    Q8_0,
    /// Five trits a byte, and an `F32` scale for each group of columns, or else for each row.
    Ternary { group: Option<usize> },
    /// As `Ternary` with a scale for each row, on inputs that pass through a Hadamard transform.
    MixedTernary,
    /// Trits with a scale and an offset for each group, and a sparse FP8 residual.
    Qtea,
    /// Trellis codes with a scale for each row, on rotated inputs.
    Trellis(Trellis),
}

impl Form {
    /// The forms that a model's own files may hold.
    pub const CONVERTED: [Self; 8] = [
        Self::Q4_0,
        Self::Q8_0,
        Self::MixedTernary,
        Self::Qtea,
        Self::Trellis(Trellis::Bits2),
        Self::Trellis(Trellis::Bits3),
        Self::Trellis(Trellis::Bits4),
        Self::Trellis(Trellis::Bits5),
    ];

    /// Widest group first. Each is a multiple of the next, so what fits one fits all later ones.
    pub const TERNARY: [Self; 5] = [
        Self::Ternary { group: None },
        Self::Ternary { group: Some(256) },
        Self::Ternary { group: Some(128) },
        Self::Ternary { group: Some(64) },
        Self::Ternary { group: Some(32) },
    ];

    /// The end of the name of the scales that [`Self::scales_per_row`] counts.
    pub const SCALES: &str = "scales";

    /// And of the one that holds a scale for each input.
    pub const INPUT_SCALES: &str = "input.scale";

    /// The end of the name of the codes.
    pub const fn codes_name(self) -> &'static str {
        match self {
            Self::Q4_0 => "q4_0",
            Self::Q8_0 => "q8_0",
            Self::Ternary { .. } | Self::MixedTernary => "trit5",
            Self::Qtea => "qtea.ternary",
            Self::Trellis(Trellis::Bits2) => "trellis2",
            Self::Trellis(Trellis::Bits3) => "trellis3",
            Self::Trellis(Trellis::Bits4) => "trellis4",
            Self::Trellis(Trellis::Bits5) => "trellis5",
        }
    }

    /// Of the codes.
    pub const fn encoding(self) -> Encoding {
        match self {
            Self::Q4_0 => Encoding::Q4_0,
            Self::Q8_0 => Encoding::Q8_0,
            Self::Ternary { .. } | Self::MixedTernary => Encoding::Trit5,
            Self::Qtea => Encoding::Qtea,
            Self::Trellis(trellis) => Encoding::Trellis(trellis),
        }
    }

    /// The kernels' format for it. QTEA's depends on the matrix.
    pub const fn format(self) -> Option<Format> {
        match self {
            Self::Ternary { group } => Some(Format::Ternary { group }),
            _ => self.encoding().format(),
        }
    }

    /// The bytes of `cols` codes.
    pub const fn row_bytes(self, cols: usize) -> usize {
        self.encoding().row_bytes(cols)
    }

    pub const fn scales_per_row(self, cols: usize) -> usize {
        match self {
            Self::Ternary { group: Some(group) } => cols.div_ceil(group),
            Self::Ternary { group: None } | Self::MixedTernary | Self::Trellis(_) => 1,
            Self::Q4_0 | Self::Q8_0 | Self::Qtea => 0,
        }
    }
}
