//! The few number formats that every weight matrix is reduced to.
//!
//! This is the meeting point of files and kernels. A reader turns each row of a file's tensor into
//! a [`CodedRow`], and a kernel packs such rows in its own order. Neither sees the other's bits.

#![forbid(unsafe_code)]

mod input_map;
mod levels;
mod trellis;

pub use input_map::{HADAMARD_COLS, InputMap, TRIT_FACTORS, hadamard};
pub use levels::Levels;
pub use trellis::Trellis;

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
    /// `scales[c / 32] * code - mins[c / 32]`, 4-bit codes
    Q4Min,
    /// As [`Format::Q4Min`], with 5-bit codes.
    Q5Min,
    /// `scales[c / 256] * sub_scales[c / 32] * code - mins[c / 256] * sub_mins[c / 32]`, 4-bit codes
    Q4Affine,
    /// As [`Format::Q4Affine`], with 5-bit codes.
    Q5Affine,
    /// As [`Format::Q4Affine`], with 2-bit codes, and a sub-scale and a sub-min below 16 for
    /// every 16 columns.
    Q2Affine,
    /// `scales[c / 256] * sub_scales[c / 16] * (code - 4)`
    Q3,
    /// `scales[c / 256] * sub_scales[c / 16] * (code - 32)`
    Q6,
    /// `scales[c / 32] * levels[code]`, with [`Levels::Iq4`]
    Iq4,
    /// `scales[c / 32] * levels[code]`, with [`Levels::Fp4`]. The scales are powers of two.
    Fp4,
    /// `scales[c / 256] * sub_scales[c / 32] * levels[code]`, 4-bit codes
    Table4(Levels),
    /// `scales[c / 256] * sub_scales[c / 16] * levels[code]`, 3-bit codes
    Table3(Levels),
    /// `scales[0]` times [`Trellis::values`]
    Trellis(Trellis),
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
            Self::Q2Affine => 3,
            Self::Q3 | Self::Table3(_) => 7,
            Self::Q4 | Self::Q4Min | Self::Q4Affine | Self::Iq4 | Self::Fp4 | Self::Table4(_) => 15,
            Self::Q5 | Self::Q5Min | Self::Q5Affine => 31,
            Self::Q6 => 63,
            Self::Q8 => 255,
            Self::Trellis(trellis) => (1 << trellis.bits()) - 1,
        }
    }

    /// What is subtracted from a code before it is scaled.
    pub const fn zero_code(self) -> u8 {
        let is_centred = !self.has_mins() && self.levels().is_none();
        if is_centred && !matches!(self, Self::Binary) { self.max_code().div_ceil(2) } else { 0 }
    }

    /// The table that the codes index, if they do.
    pub const fn levels(self) -> Option<Levels> {
        match self {
            Self::Iq4 => Some(Levels::Iq4),
            Self::Fp4 => Some(Levels::Fp4),
            Self::Table4(levels) | Self::Table3(levels) => Some(levels),
            _ => None,
        }
    }

    /// Whether each scale has a min beside it, and each sub-scale a sub-min.
    pub const fn has_mins(self) -> bool {
        matches!(self, Self::Q4Min | Self::Q5Min | Self::Q2Affine | Self::Q4Affine | Self::Q5Affine)
    }

    /// Columns under each of [`CodedRow::sub_scales`], if there are any.
    pub const fn sub_scale_span(self) -> Option<usize> {
        match self {
            Self::Q4Affine | Self::Q5Affine | Self::Table4(_) => Some(BLOCK),
            Self::Q2Affine | Self::Q3 | Self::Q6 | Self::Table3(_) => Some(BLOCK / 2),
            _ => None,
        }
    }

    /// Columns under each of [`CodedRow::scales`], in a row of `cols` columns.
    pub const fn scale_span(self, cols: usize) -> usize {
        match self {
            Self::Ternary { group: Some(group) } => group,
            Self::Ternary { group: None } | Self::Trellis(_) => cols.next_multiple_of(BLOCK),
            Self::Ternary128 | Self::Binary => GROUP,
            Self::Qtea { .. } => QTEA_GROUP,
            _ if self.sub_scale_span().is_some() => SUPER_BLOCK,
            _ => BLOCK,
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
/// `scales` and `mins` hold `f16` values, except in `Ternary`, `Trellis`, `Qtea`, `Fp4`, `Table4` and
/// `Table3`.
#[derive(Clone, Debug)]
pub struct CodedRow {
    /// One for each column, then padding to a whole block. Padding may be any legal code, but in a
    /// trellis it bears on its neighbours.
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
        let sub_scales = format.sub_scale_span().map_or(0, |span| padded / span);
        let (mins, sub_mins) = if format.has_mins() { (scales, sub_scales) } else { (0, 0) };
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
        if let Format::Trellis(trellis) = format {
            for (weights, codes) in weights.chunks_mut(BLOCK).zip(self.codes.as_chunks().0) {
                let pairs = weights.iter_mut().zip(trellis.values(codes));
                pairs.for_each(|(weight, value)| *weight = self.scales[0] * value);
            }
            return;
        }
        let (weights, floats) =
            weights.split_at_mut(weights.len() - self.offsets.len() - self.residuals.len());
        let values = self.offsets.iter().copied().chain(self.residuals.iter().copied().map(e4m3));
        floats.iter_mut().zip(values).for_each(|(weight, value)| *weight = value);

        let span = format.scale_span(weights.len());
        let (zero, levels) = (f32::from(format.zero_code()), format.levels().map(Levels::values));
        let runs = weights.chunks_mut(RUN).zip(self.codes.chunks(RUN));
        for (run, (weights, codes)) in runs.enumerate() {
            let outer = run * RUN / span;
            let (mut scale, mut min) = match format {
                Format::Binary => (2.0 * self.scales[outer], self.scales[outer]),
                _ => (self.scales[outer], self.mins.get(outer).copied().unwrap_or(0.0)),
            };
            if let Some(inner) = format.sub_scale_span().map(|span| run * RUN / span) {
                scale *= f32::from(self.sub_scales[inner]);
                min *= self.sub_mins.get(inner).map_or(0.0, |&sub_min| f32::from(sub_min));
            }
            let pairs = weights.iter_mut().zip(codes);
            match levels {
                Some(levels) => pairs.for_each(|(weight, &code)| {
                    *weight = scale * f32::from(levels[usize::from(code % 16)]);
                }),
                None => pairs
                    .for_each(|(weight, &code)| *weight = scale * (f32::from(code) - zero) - min),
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
