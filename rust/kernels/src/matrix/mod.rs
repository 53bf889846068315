//! Weight matrices, laid out for one instruction set, and their products with activations.
//!
//! One item of work is a *strip* of 32 rows, which is a few [panels](panel). A matrix is stored as
//! *planes*: plane `p` holds panel `p` of every strip. A worker that goes from strip to strip
//! therefore reads a few unbroken streams, which is how memory is read fastest.

mod panel;
mod product;
mod scales;
mod strip;
mod tail;
mod tile;

use citric_formats::{CodedRow, Format, Levels, Trellis};

pub use panel::Scratch;
pub use strip::{Piece, STRIP, Strip};

use crate::codes::{Bits, Table, TernaryCodes};
use crate::simd::lanes;
use crate::trellis::TrellisCodes;
use crate::{Inputs, Isa, Rounding};
use panel::Shape;
use scales::{Exponent, HalfPerGroup, Lane, PerBlock, PerGroup, TwoLevel, TwoLevelAffine};
use tail::Tail;
use tile::{Grouped, Integer, Scaled, WideInteger};

/// The widest matrix. Sums over a whole row stay exact in an `f32` up to here.
pub const MAX_COLS: usize = 1 << 17;

/// Evaluates a body with `$shape` bound to the panel [`Shape`] of a format. The formats that meet
/// only [`Rounding::Groups`], and those that meet only [`Rounding::BoundedToken`], may have bodies of
/// their own.
macro_rules! with_shape {
    ($s:ident, $format:expr, $cols:expr, |$shape:ident| $body:expr) => {
        with_shape!($s, $format, $cols, |$shape| $body, in groups $body, in tokens $body)
    };
    (
        $s:ident, $format:expr, $cols:expr, |$shape:ident| $body:expr,
        in groups $grouped:expr, in tokens $whole:expr
    ) => {
        with_shape!(@arms $s, $format, $cols, $shape;
            Format::Ternary { .. } | Format::Qtea { .. } => trits($s), PerGroup, $body;
            Format::Ternary128 => trits($s), HalfPerGroup, $grouped;
            Format::Binary => Bits::<1>, HalfPerGroup, $grouped;
            Format::Q4 => Bits::<4>, PerBlock::<false>, $body;
            Format::Q5 => Bits::<5>, PerBlock::<false>, $body;
            Format::Q8 => Bits::<8>, PerBlock::<false>, $body;
            Format::Q4Min => Bits::<4>, PerBlock::<true>, $body;
            Format::Q5Min => Bits::<5>, PerBlock::<true>, $body;
            Format::Q2Affine => Bits::<2>, TwoLevelAffine::<2>, $body;
            Format::Q4Affine => Bits::<4>, TwoLevelAffine::<1>, $body;
            Format::Q5Affine => Bits::<5>, TwoLevelAffine::<1>, $body;
            Format::Q3 => Bits::<3>, TwoLevel::<2>, $body;
            Format::Q6 => Bits::<6>, TwoLevel::<2>, $body;
            Format::Iq4 => Table::<4, 255>::new(Levels::Iq4), PerBlock::<false>, $body;
            Format::Fp4 => Table::<4, 31>::new(Levels::Fp4), Exponent, $body;
            Format::Table4(levels) => Table::<4, 255>::new(levels), TwoLevel::<1>, $body;
            Format::Table3(levels) => Table::<3, 255>::new(levels), TwoLevel::<2>, $body;
            Format::Trellis(Trellis::Bits2) => TrellisCodes::<2>, PerGroup, $whole;
            Format::Trellis(Trellis::Bits3) => TrellisCodes::<3>, PerGroup, $whole;
            Format::Trellis(Trellis::Bits4) => TrellisCodes::<4>, PerGroup, $whole;
            Format::Trellis(Trellis::Bits5) => TrellisCodes::<5>, PerGroup, $whole;
        )
    };
    (@arms $s:ident, $format:expr, $cols:expr, $shape:ident;
        $($name:pat => $codes:expr, $scales:expr, $body:expr;)*) => {
        match $format {
            $($name => {
                let $shape = Shape::new($s, $codes, $scales, $cols, $format.scale_span($cols));
                $body
            })*
        }
    };
}

fn trits<S: TernaryCodes>(_: S) -> S::Codes {
    S::Codes::default()
}

/// How a matrix lies in memory. Its bytes belong to the caller.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    isa: Isa,
    /// `None` for floats.
    format: Option<Format>,
    rows: usize,
    cols: usize,
    lanes: usize,
    panel_bytes: usize,
    /// The end of each panel. It is empty in most formats.
    tail: Tail,
}

impl Layout {
    pub fn new(isa: Isa, format: Option<Format>, rows: usize, cols: usize) -> Self {
        assert!(rows > 0 && (1..=MAX_COLS).contains(&cols));
        let (lanes, panel_bytes) = dispatch!(isa, |s| match format {
            Some(format) => (lanes(s), with_shape!(s, format, cols, |shape| shape.bytes())),
            None => (lanes(s), lanes(s) * cols * size_of::<f32>()),
        });
        let tail = Tail::new(format.map_or([0, 0], |format| format.float_cols(cols)));
        Self { isa, format, rows, cols, lanes, panel_bytes: panel_bytes + tail.bytes(lanes), tail }
    }

    pub fn format(&self) -> Option<Format> {
        self.format
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn strips(&self) -> usize {
        self.rows.div_ceil(STRIP)
    }

    pub fn planes(&self) -> usize {
        STRIP / self.lanes
    }

    pub fn panel_bytes(&self) -> usize {
        self.panel_bytes
    }

    pub fn strip_bytes(&self) -> usize {
        self.planes() * self.panel_bytes
    }

    pub fn plane_bytes(&self) -> usize {
        self.strips() * self.panel_bytes
    }

    pub fn bytes(&self) -> usize {
        self.planes() * self.plane_bytes()
    }

    fn tail_start(&self) -> usize {
        self.panel_bytes - self.tail.bytes(self.lanes)
    }

    /// The rows of the `index`th panel in memory. Padding rows are left out; their bytes may be
    /// anything, and so may their results.
    pub fn panel_rows(&self, index: usize) -> std::ops::Range<usize> {
        let first = index % self.strips() * STRIP + index / self.strips() * self.lanes;
        first..self.rows.min(first + self.lanes)
    }

    /// Writes `coded` as row `row` into the bytes of that row's panel.
    pub fn pack_codes(&self, row: usize, coded: &CodedRow, panel: &mut [u8]) {
        let (format, cols) = (self.format.expect("the matrix has codes"), self.cols);
        let (panel, tail) = panel.split_at_mut(self.tail_start());
        dispatch!(self.isa, |s| {
            with_shape!(s, format, cols, |shape| shape.pack(s, coded, row, panel));
            self.tail.pack(coded, Lane { bytes: tail, lane: row % lanes(s), s });
        })
    }

    /// Writes `weights` as row `row` into the bytes of that row's panel.
    pub fn pack_floats(&self, row: usize, weights: &[f32], panel: &mut [u8]) {
        assert!(self.format.is_none() && weights.len() == self.cols);
        dispatch!(self.isa, |s| {
            let mut lane = Lane { bytes: panel, lane: row % lanes(s), s };
            for (col, weight) in weights.iter().enumerate() {
                lane.put(col, weight.to_ne_bytes());
            }
        })
    }

    /// Packs a whole coded matrix on this thread. `read(row, coded)` supplies each row.
    pub fn pack_with(
        &self,
        bytes: &mut [u8],
        coded: &mut CodedRow,
        mut read: impl FnMut(usize, &mut CodedRow),
    ) {
        for (index, panel) in bytes.chunks_exact_mut(self.panel_bytes).enumerate() {
            for row in self.panel_rows(index) {
                read(row, coded);
                self.pack_codes(row, coded, panel);
            }
        }
    }

    /// Multiplies a strip of the matrix in `bytes` by each token of `inputs`.
    pub fn multiply(
        &self,
        bytes: &[u8],
        piece: impl Into<Piece>,
        inputs: Inputs,
        sums: &mut [Strip],
        scratch: &mut Scratch,
    ) {
        self.multiply_piece(bytes, piece.into(), inputs, sums, scratch);
    }

    /// Not generic, so that the kernels are compiled once, and in this crate.
    fn multiply_piece(
        &self,
        bytes: &[u8],
        Piece { strip, half }: Piece,
        inputs: Inputs,
        sums: &mut [Strip],
        scratch: &mut Scratch,
    ) {
        assert!(half.is_none_or(|half| half < 2));
        assert!(bytes.len() == self.bytes() && strip < self.strips());
        assert!(inputs.cols == self.cols && inputs.words.len() == sums.len() * inputs.row_words());
        assert!(inputs.rounding.floats() == self.tail.cols());
        let (first, stride, cols) =
            (&bytes[strip * self.panel_bytes..], self.plane_bytes(), self.cols);
        let Some(format) = self.format else {
            assert!(
                matches!(inputs.rounding, Rounding::Float { .. }),
                "a float matrix needs float inputs"
            );
            let panel =
                |plane: usize| bytemuck::cast_slice(&first[plane * stride..][..self.panel_bytes]);
            return dispatch!(self.isa, |s| for plane in (0..self.planes()).step_by(2) {
                product::multiply_floats(
                    s,
                    [panel(plane), panel(plane + 1)],
                    inputs.words,
                    sums,
                    plane * self.lanes,
                );
            });
        };
        let suits_inputs = match inputs.rounding {
            Rounding::Groups => format.has_whole_groups(),
            Rounding::Float { .. } => false,
            Rounding::BoundedToken => matches!(format, Format::Trellis(_)),
            _ => !matches!(format, Format::Ternary128 | Format::Binary | Format::Trellis(_)),
        };
        assert!(suits_inputs, "{format:?} cannot meet inputs in {:?}", inputs.rounding);
        let (out, start) = (&mut *sums, first.as_ptr());
        // SAFETY: the sizes were checked above, and the shape is the one that they were derived from.
        dispatch!(self.isa, |s| unsafe {
            let ternary = || {
                Shape::new(s, trits(s), PerGroup, cols, format.scale_span(cols)).at(start, stride)
            };
            match (format, inputs.rounding) {
                (Format::Ternary { group: None }, Rounding::Token { .. }) => {
                    product::multiply_integers(s, Integer, ternary(), half, inputs, out, scratch);
                }
                (Format::Ternary { .. }, Rounding::Groups) => {
                    product::multiply(s, Grouped, ternary(), half, inputs, out, scratch);
                }
                _ => with_shape!(
                    s, format, cols,
                    |shape| product::multiply(s, Scaled, shape.at(start, stride), half, inputs, out, scratch),
                    in groups product::multiply(s, Grouped, shape.at(start, stride), half, inputs, out, scratch),
                    in tokens product::multiply_integers(s, WideInteger, shape.at(start, stride), half, inputs, out, scratch)
                ),
            }
        });
        if self.tail.cols() > 0 {
            let tails = &first[self.tail_start()..];
            dispatch!(self.isa, |s| self.tail.add(s, tails, stride, inputs, sums));
        }
    }
}
