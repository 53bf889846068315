//! The few number formats that every weight matrix is reduced to.
//!
//! This is the meeting point of files and kernels. A reader turns each row of a file's tensor into
//! a [`CodedRow`], and a kernel packs such rows in its own order. Neither sees the other's bits.

#![forbid(unsafe_code)]

mod input_map;

pub use input_map::{HADAMARD_COLS, InputMap, TRIT_FACTORS, hadamard};

/// Columns that share one activation scale. Rows are padded to whole blocks.
pub const BLOCK: usize = 32;

/// Columns that share the outer scales of the two-level formats.
pub const SUPER_BLOCK: usize = 256;

/// Columns that share a scale in Bonsai's weights, and in the activations that meet them.
pub const GROUP: usize = 128;

/// Columns that share a scale and an offset in QTEA.
pub const QTEA_GROUP: usize = 128;

/// How a matrix's weights follow from its codes. `c` is the column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// `scales[c / group] * (code - 1)`. The group is a multiple of [`BLOCK`], or else the row.
    Ternary { group: Option<usize> },
    /// `scales[c / 128] * (code - 1)`, with `f16` scales
    Ternary128,
    /// `scales[c / 128] * (2 * code - 1)`
    Binary,
    /// `scales[c / 32] * (code - 8)`
    Q4,
    /// `scales[c / 32] * (code - 16)`
    Q5,
    /// `scales[c / 32] * (code - 128)`
    Q8,
    /// `scales[c / 256] * sub_scales[c / 32] * code - mins[c / 256] * sub_mins[c / 32]`, 4-bit codes
    Q4Affine,
    /// As [`Format::Q4Affine`], with 5-bit codes.
    Q5Affine,
    /// `scales[c / 256] * sub_scales[c / 16] * (code - 32)`
    Q6,
    /// `scales[c / 128] * (code - 1)`, then `offsets` and `residuals` as further columns. Their
    /// inputs come from [`InputMap::Qtea`].
    Qtea { salient: usize },
}

impl Format {
    /// The largest legal code.
    pub const fn max_code(self) -> u8 {
        match self {
            Self::Binary => 1,
            Self::Ternary { .. } | Self::Ternary128 | Self::Qtea { .. } => 2,
            Self::Q4 | Self::Q4Affine => 15,
            Self::Q5 | Self::Q5Affine => 31,
            Self::Q6 => 63,
            Self::Q8 => 255,
        }
    }

    /// What is subtracted from a code before it is scaled.
    pub const fn zero_code(self) -> u8 {
        match self {
            Self::Q4Affine | Self::Q5Affine | Self::Binary => 0,
            _ => self.max_code().div_ceil(2),
        }
    }

    /// Columns under each of [`CodedRow::scales`], in a row of `cols` columns.
    pub const fn scale_span(self, cols: usize) -> usize {
        match self {
            Self::Ternary { group: Some(group) } => group,
            Self::Ternary { group: None } => cols.next_multiple_of(BLOCK),
            Self::Ternary128 | Self::Binary => GROUP,
            Self::Q4 | Self::Q5 | Self::Q8 => BLOCK,
            Self::Q4Affine | Self::Q5Affine | Self::Q6 => SUPER_BLOCK,
            Self::Qtea { .. } => QTEA_GROUP,
        }
    }

    /// Whether the codes have at most three values, and no scale changes within a [`GROUP`].
    pub const fn has_whole_groups(self) -> bool {
        match self {
            Self::Ternary { group: Some(group) } => group.is_multiple_of(GROUP),
            _ => matches!(self, Self::Ternary { group: None } | Self::Ternary128 | Self::Binary),
        }
    }

    /// How many offsets and how many residuals follow `cols` coded columns.
    pub const fn float_cols(self, cols: usize) -> [usize; 2] {
        match self {
            Self::Qtea { salient } => [cols.div_ceil(QTEA_GROUP), salient],
            _ => [0, 0],
        }
    }
}

/// One row of a matrix, a byte for each code. The fields that a format does not use are empty.
///
/// Only [`Format::Ternary`] and QTEA keep `scales` in full precision: the others hold `f16` values.
#[derive(Clone, Debug)]
pub struct CodedRow {
    /// One for each column, then padding to a whole block. Padding may be any legal code.
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub mins: Vec<f32>,
    pub sub_scales: Vec<i8>,
    pub sub_mins: Vec<i8>,
    pub offsets: Vec<f32>,
    /// See [`e4m3`].
    pub residuals: Vec<u8>,
}

impl CodedRow {
    /// A row of `cols` zeros, with every field at its final length.
    pub fn new(format: Format, cols: usize) -> Self {
        let padded = cols.next_multiple_of(BLOCK);
        let scales = cols.div_ceil(format.scale_span(cols));
        let (mins, sub_scales, sub_mins) = match format {
            Format::Q4Affine | Format::Q5Affine => (scales, padded / BLOCK, padded / BLOCK),
            Format::Q6 => (0, 2 * padded / BLOCK, 0),
            _ => (0, 0, 0),
        };
        let [offsets, residuals] = format.float_cols(cols);
        Self {
            codes: vec![format.zero_code(); padded],
            scales: vec![0.0; scales],
            mins: vec![0.0; mins],
            sub_scales: vec![0; sub_scales],
            sub_mins: vec![0; sub_mins],
            offsets: vec![0.0; offsets],
            residuals: vec![0; residuals],
        }
    }

    /// Writes the row's weights, one for each coded column and each float one.
    pub fn dequantize(&self, format: Format, weights: &mut [f32]) {
        const RUN: usize = BLOCK / 2;
        let (weights, floats) =
            weights.split_at_mut(weights.len() - self.offsets.len() - self.residuals.len());
        let values = self.offsets.iter().copied().chain(self.residuals.iter().copied().map(e4m3));
        floats.iter_mut().zip(values).for_each(|(weight, value)| *weight = value);

        let span = format.scale_span(weights.len());
        let zero = f32::from(format.zero_code());
        let runs = weights.chunks_mut(RUN).zip(self.codes.chunks(RUN));
        for (run, (weights, codes)) in runs.enumerate() {
            let outer = run * RUN / span;
            let (scale, min) = match format {
                Format::Q4Affine | Format::Q5Affine => (
                    self.scales[outer] * f32::from(self.sub_scales[run / 2]),
                    self.mins[outer] * f32::from(self.sub_mins[run / 2]),
                ),
                Format::Q6 => (self.scales[outer] * f32::from(self.sub_scales[run]), 0.0),
                Format::Binary => (2.0 * self.scales[outer], self.scales[outer]),
                _ => (self.scales[outer], 0.0),
            };
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = scale * (f32::from(code) - zero) - min;
            }
        }
    }
}

/// A float of a sign, four bits of exponent and three of mantissa. Readers refuse its NaN.
pub fn e4m3(byte: u8) -> f32 {
    let (exponent, mantissa) = (byte >> 3 & 15, u32::from(byte & 7));
    let units = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
    units as f32 / if byte < 128 { 512.0 } else { -512.0 }
}
