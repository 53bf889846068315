//! A matrix in a mapped file, read a row at a time.

pub mod decode;
pub mod encoding;
pub mod form;
#[allow(unsafe_code)]
pub mod mapping;
pub mod rows;
mod survey;

use std::sync::Arc;

use citric_formats::{CodedRow, Format, GROUP, InputMap};
use half::f16;

use self::decode::{ggml, qtea, trellis, trits};
use self::encoding::Encoding;
use self::mapping::Bytes;
use self::rows::RowOrder;

/// Weights in one piece of parallel work.
const PIECE_WEIGHTS: usize = 1 << 18;

#[derive(Clone, Debug)]
pub struct Tensor {
    name: Arc<str>,
    bytes: Bytes,
    encoding: Encoding,
    rows: usize,
    /// Of the stored values. They are the matrix's own, unless it has an input map.
    cols: usize,
    /// With the bytes that it takes in the file.
    input_map: Option<(Arc<InputMap>, usize)>,
    format: Option<Format>,
    scaling: Scaling,
    order: RowOrder,
    is_transposed: bool,
    /// Whether floats are read from the file and not through the mapping.
    looked_up: bool,
}

/// What is applied to the stored values.
#[derive(Clone, Debug)]
enum Scaling {
    None,
    Whole(f32),
    /// An `f32` for each row, or for each group of a row.
    Table(Bytes),
    /// A byte for each block of MXFP4.
    Exponents(Bytes),
    /// BitNet's master weights, which round to -1, 0 or 1 times this.
    Masters(f32),
    Qtea(Arc<qtea::Coefficients>),
}

impl Tensor {
    /// The caller has checked the length of `bytes`.
    pub(crate) fn new(
        name: &str,
        bytes: Bytes,
        encoding: Encoding,
        rows: usize,
        cols: usize,
    ) -> Self {
        let (name, format) = (name.into(), encoding.format());
        Self {
            name,
            bytes,
            encoding,
            rows,
            cols,
            input_map: None,
            format,
            scaling: Scaling::None,
            order: RowOrder::Plain,
            is_transposed: false,
            looked_up: false,
        }
    }

    pub(crate) fn scaled(self, factor: f32) -> Self {
        let factor = match self.scaling {
            Scaling::Whole(earlier) => earlier * factor,
            _ => factor,
        };
        // Other formats would have to round the product to f16.
        let format = self.format.filter(|format| matches!(format, Format::Ternary { .. }));
        Self { scaling: Scaling::Whole(factor), format, ..self }
    }

    pub(crate) fn with_scales(self, table: Bytes, group: Option<usize>) -> Self {
        let fits_a_half = |&bytes: &[u8; 4]| {
            let scale = f32::from_le_bytes(bytes);
            f16::from_f32(scale).to_f32() == scale
        };
        let format = match (self.encoding, group) {
            (Encoding::Trellis(trellis), _) => Format::Trellis(trellis),
            (_, Some(GROUP)) if table.as_chunks().0.iter().all(fits_a_half) => Format::Ternary128,
            _ => Format::Ternary { group },
        };
        Self { scaling: Scaling::Table(table), format: Some(format), ..self }
    }

    pub(crate) fn with_qtea(self, coefficients: qtea::Coefficients, salient: usize) -> Self {
        Self {
            scaling: Scaling::Qtea(coefficients.into()),
            format: Some(Format::Qtea { salient }),
            ..self
        }
    }

    pub(crate) fn with_input_map(self, map: Arc<InputMap>, stored_bytes: usize) -> Self {
        Self { input_map: Some((map, stored_bytes)), ..self }
    }

    pub(crate) fn with_exponents(self, exponents: Bytes) -> Self {
        Self { scaling: Scaling::Exponents(exponents), ..self }
    }

    /// For a matrix that is multiplied in floats, whatever its type.
    pub(crate) fn in_floats(self) -> Self {
        Self { format: None, ..self }
    }

    /// For a table of which a token needs one row. A fault would map up to 2 MB around that row,
    /// and a few hundred tokens would make the whole table resident.
    pub(crate) fn for_lookups(self) -> Self {
        let has_whole_rows = self.encoding != Encoding::I2_S
            && !matches!(self.scaling, Scaling::Table(_) | Scaling::Qtea(_));
        Self { looked_up: has_whole_rows, ..self }
    }

    /// The name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.input_map().map_or(self.cols, |map| map.cols())
    }

    /// The columns of [`Tensor::read_codes`].
    pub fn coded_cols(&self) -> usize {
        self.cols
    }

    /// What inputs must pass through before they meet the codes. Equal maps in a row are one.
    pub fn input_map(&self) -> Option<&Arc<InputMap>> {
        self.input_map.as_ref().map(|(map, _)| map)
    }

    /// The bytes that the weights and their scales take in the file.
    pub fn stored_bytes(&self) -> usize {
        self.bytes.len() / self.order.step()
            + self.input_map.as_ref().map_or(0, |&(_, bytes)| bytes)
            + match &self.scaling {
                Scaling::None | Scaling::Masters(_) => 0,
                Scaling::Whole(_) => size_of::<f32>(),
                Scaling::Table(table) | Scaling::Exponents(table) => {
                    table.len() / self.order.step()
                }
                Scaling::Qtea(coefficients) => {
                    coefficients.all().map(|bytes| bytes.len()).iter().sum()
                }
            }
    }

    /// The format that [`Tensor::read_codes`] gives, if the values fit one.
    pub fn format(&self) -> Option<Format> {
        self.format
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    pub(crate) fn len(&self) -> usize {
        self.rows * self.cols()
    }

    /// Rows in one piece of parallel work.
    pub fn piece_rows(&self) -> usize {
        PIECE_WEIGHTS.div_ceil(self.cols)
    }

    /// Writes a row's exact values, whatever its type.
    pub fn read_floats(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() == self.cols());
        let row = self.order.stored(row);
        if let Some(map) = self.input_map() {
            let mut weights = vec![0.0; map.width()];
            self.read_stored(row, &mut weights);
            map.pull_back(&mut weights, out);
        } else {
            self.read_stored(row, out);
        }
        match self.scaling {
            Scaling::Whole(factor) => out.iter_mut().for_each(|value| *value *= factor),
            Scaling::Masters(scale) => {
                // Halves round to even, so exactly a half becomes zero.
                let inverse = 1.0 / scale;
                for value in out {
                    let survives = (*value * inverse).abs() > 0.5;
                    *value = if survives { scale.copysign(*value) } else { 0.0 };
                }
            }
            Scaling::None | Scaling::Table(_) | Scaling::Exponents(_) | Scaling::Qtea(_) => {}
        }
    }

    /// Fills a row that `CodedRow::new(format, coded_cols)` made.
    ///
    /// # Panics
    /// If the tensor has no format.
    pub fn read_codes(&self, row: usize, out: &mut CodedRow) {
        assert!(row < self.rows);
        let format = self.format.expect("only a tensor with a format has codes");
        self.decode(&self.bytes, self.order.stored(row), format, out);
        if let Scaling::Whole(factor) = self.scaling {
            out.scales.iter_mut().for_each(|scale| *scale *= factor);
        }
    }

    /// About the bytes that reading a row will touch, for a caller that prefetches.
    pub fn bytes_near(&self, row: usize) -> &[u8] {
        let len = self.bytes.len() / self.rows;
        &self.bytes[row * len..][..len]
    }

    /// Takes the tensor's pages out of the resident set. It can still be read.
    pub fn release(&self) {
        self.bytes.release();
        match &self.scaling {
            Scaling::Table(table) | Scaling::Exponents(table) => table.release(),
            Scaling::Qtea(coefficients) => coefficients.all().into_iter().for_each(Bytes::release),
            _ => {}
        }
    }

    fn read_stored(&self, row: usize, out: &mut [f32]) {
        if self.is_transposed {
            return self.read_column(row, out);
        }
        if !self.looked_up {
            return self.decode_floats(&self.bytes, row, out);
        }
        let mut bytes = vec![0; self.encoding.row_bytes(self.cols)];
        match self.bytes.read(row * bytes.len(), &mut bytes) {
            Ok(()) => self.decode_floats(&bytes, 0, out),
            // The file was cut or its disk has failed. NaN fails the request that asked.
            Err(_) => out.fill(f32::NAN),
        }
    }

    fn row_of<'a>(&self, bytes: &'a [u8], row: usize) -> &'a [u8] {
        let len = self.encoding.row_bytes(self.cols);
        &bytes[row * len..][..len]
    }

    fn decode_floats(&self, bytes: &[u8], row: usize, out: &mut [f32]) {
        match self.format.or(self.encoding.format()) {
            Some(format) => {
                let mut coded = CodedRow::new(format, self.cols);
                self.decode(bytes, row, format, &mut coded);
                coded.dequantize(format, out);
            }
            None => decode::floats(self.encoding, self.row_of(bytes, row), out),
        }
    }

    fn decode(&self, bytes: &[u8], row: usize, format: Format, out: &mut CodedRow) {
        if let Scaling::Qtea(coefficients) = &self.scaling {
            return coefficients.decode(self.row_of(bytes, row), row, [self.rows, self.cols], out);
        }
        if let (Format::Trellis(trellis), Scaling::Table(scales)) = (format, &self.scaling) {
            decode::floats(Encoding::F32, &scales[4 * row..][..4], &mut out.scales);
            return trellis::codes(trellis, self.row_of(bytes, row), &mut out.codes);
        }
        if let Scaling::Exponents(exponents) = &self.scaling {
            let exponents = &exponents[row * out.scales.len()..];
            out.scales
                .iter_mut()
                .zip(exponents)
                .for_each(|(scale, &e)| *scale = ggml::fp4_scale(e));
        }
        let Some(Format::Ternary { group: block }) = self.encoding.format() else {
            return ggml::codes(self.encoding, self.row_of(bytes, row), out);
        };
        trits::codes(self.encoding, bytes, row, &mut out.codes[..self.cols]);
        let codes = out.codes[..self.cols].iter_mut();
        match format {
            Format::Q4 => codes.for_each(|code| *code += format.zero_code() - 1),
            Format::Binary => codes.for_each(|code| *code /= 2),
            _ => {}
        }
        match (block, &self.scaling) {
            (Some(block), _) => {
                let (span, block_bytes) = (format.scale_span(self.cols), self.encoding.block().1);
                let blocks =
                    self.row_of(bytes, row).chunks(block_bytes).step_by(span.div_ceil(block));
                for (scales, bytes) in out.scales.chunks_mut(block.div_ceil(span)).zip(blocks) {
                    scales.fill(trits::split_block(self.encoding, bytes).0);
                }
            }
            (None, Scaling::Table(table)) => {
                let len = size_of_val(&out.scales[..]);
                decode::floats(Encoding::F32, &table[row * len..][..len], &mut out.scales);
            }
            (None, _) => out.scales.fill(1.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::{Error, Result};
    use crate::testing::{coded_values_of, float_tensor, floats_of, mapped, on_team};

    fn surveyed(bytes: &[u8], encoding: Encoding, rows: usize, cols: usize) -> Result<Tensor> {
        on_team(|team| Tensor::new("t", mapped(bytes), encoding, rows, cols).survey(team))
    }

    fn q2_0(scale: f32, byte: u8) -> Vec<u8> {
        [&f16::from_f32(scale).to_le_bytes()[..], &[byte; 16]].concat()
    }

    #[test]
    fn trit5_restarts_each_row_and_ignores_padding() {
        let bytes = [2 + 3 + 81 * 2, 254, 121, 0];
        let tensor = surveyed(&bytes, Encoding::Trit5, 2, 6).unwrap().scaled(2.0);
        let expected = [2.0, 0.0, -2.0, -2.0, 2.0, 2.0, 0.0, 0.0, 0.0, 0.0, 0.0, -2.0];
        assert_eq!(floats_of(&tensor), expected);
        assert_eq!(coded_values_of(&tensor), expected);
    }

    #[test]
    fn one_bitnet_byte_serves_four_distant_rows() {
        let tensor = surveyed(&[0b10_01_00_10, 0b01_10_10_00], Encoding::BitNet2, 8, 1).unwrap();
        assert_eq!(coded_values_of(&tensor), [1.0, -1.0, -1.0, 1.0, 0.0, 1.0, 1.0, 0.0]);
    }

    #[test]
    fn i2_s_runs_cross_rows() {
        let tensor = surveyed(&[0b00_01_10_01; 32], Encoding::I2_S, 4, 32).unwrap();
        assert_eq!(
            coded_values_of(&tensor),
            [[-1.0; 32], [0.0; 32], [1.0; 32], [0.0; 32]].as_flattened()
        );
    }

    #[test]
    fn illegal_codes_are_refused() {
        for (byte, encoding, rows, cols) in [
            (243, Encoding::Trit5, 1, 5),
            (2, Encoding::Trit8, 1, 1),
            (254, Encoding::Trit8, 1, 1),
            (0b1100, Encoding::BitNet2, 4, 1),
        ] {
            assert!(matches!(
                surveyed(&[byte], encoding, rows, cols),
                Err(Error::BadValues { .. })
            ));
        }
    }

    #[test]
    fn two_bit_blocks_get_the_simplest_format_that_keeps_their_values() {
        for (second, format) in [
            (q2_0(0.5, 0b00_01_10_00), Format::Ternary { group: None }),
            (q2_0(3.0, 0b00_01_10_00), Format::Ternary { group: Some(64) }),
            (q2_0(3.0, 0b00_01_10_11), Format::Q4),
        ] {
            let bytes = [q2_0(0.5, 0b10_00_01_01), second].concat();
            let tensor = surveyed(&bytes, Encoding::Q2_0, 1, 128).unwrap();
            let stored = floats_of(&Tensor::new("t", mapped(&bytes), Encoding::Q2_0, 1, 128));
            assert_eq!(tensor.format(), Some(format));
            assert_eq!(coded_values_of(&tensor), stored);
            assert_eq!(floats_of(&tensor), stored);
        }
    }

    #[test]
    fn neighbouring_two_bit_blocks_share_a_scale_only_if_all_do() {
        for (last, format) in
            [(3.0, Format::Ternary128), (2.0, Format::Ternary { group: Some(64) })]
        {
            let bytes = [0.5, 0.5, 3.0, last].map(|scale| q2_0(scale, 0b10_00_01_10)).concat();
            let tensor = surveyed(&bytes, Encoding::Q2_0, 1, 256).unwrap();
            assert_eq!(tensor.format(), Some(format));
            assert_eq!(coded_values_of(&tensor)[252..], [last, 0.0, -last, last]);
        }
    }

    #[test]
    fn masters_round_halves_to_zero() {
        let tensor = on_team(|team| float_tensor(&[1.0, -1.0, 1.25, -4.75], 2).ternarized(team));
        assert_eq!(floats_of(&tensor.unwrap()), [0.0, 0.0, 2.0, -2.0]);
    }

    #[test]
    fn interleaved_rows_come_back_in_order() {
        let stored = [0.0, 3.0, 1.0, 4.0, 2.0, 5.0, 6.0, 9.0, 7.0, 10.0, 8.0, 11.0];
        let tensor = float_tensor(&stored, 1).in_order(RowOrder::Interleaved { head_dim: 6 });
        assert_eq!(floats_of(&tensor), (0..12).map(|row| row as f32).collect::<Vec<_>>());
    }

    #[test]
    fn halves_need_no_alignment() {
        let bytes = mapped(&[0, 0x00, 0x3C, 0x00, 0xC0]).slice(1, 4).unwrap();
        assert_eq!(floats_of(&Tensor::new("t", bytes, Encoding::F16, 1, 2)), [1.0, -2.0]);
    }
}
