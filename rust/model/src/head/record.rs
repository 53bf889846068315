//! One row of the sketch and one query to it: how each is rounded, and how far that can err.
//!
//! The rest of a row is rounded twice, to signs and to four bits, each with the scale that leaves
//! the error square to the row (RaBitQ's). The rest is randomly rotated, so that error points
//! anywhere, whatever the query: its product with the query has a mean of zero and a variance of
//! `|error|² |query|² / (width - 1)`. Every variance here is a row's factor times a query's.

use bytemuck::{Pod, Zeroable};
use citric_formats::BLOCK;
use citric_kernels::signs::{self, Tables};
use citric_kernels::{Isa, nibbles};
use half::f16;

use super::basis::{Basis, DIRECTIONS};

/// A bound lies this many standard errors above its estimate. It fails once in 3.5 million times.
const STANDARD_ERRORS: f32 = 5.0;

/// The best step of 16 even levels for a normal variable, in standard deviations.
const NIBBLE_STEP: f32 = 0.3352;

/// The variance of rounding to whole numbers.
const ROUNDING: f32 = 1.0 / 12.0;

/// No row's four-bit error counts as less than this share of its squared length, so that one
/// factor also covers the rounding of the query.
const LEAST_NIBBLE_ERROR: f32 = 0.01;

/// The first cache line of a row's record. Its four-bit codes follow.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub coefficients: [i8; DIRECTIONS],
    pub coefficient_scale: f32,
    pub coefficient_variance: f32,
    pub sign_variance: f32,
    nibble_scale: f32,
    nibble_variance: f32,
    padding: [u32; 3],
}

impl Header {
    #[inline(always)]
    pub fn of(record: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(&record[..size_of::<Self>()])
    }
}

pub fn record_bytes(width: usize) -> usize {
    size_of::<Header>() + nibbles::row_bytes(width.next_multiple_of(BLOCK))
}

/// Rounds a split row into its zeroed `record`, and into row `index` of a band of signs.
pub fn encode(
    isa: Isa,
    coefficients: [f32; DIRECTIONS],
    rest: &[f32],
    record: &mut [u8],
    band: &mut [u8],
    index: usize,
) {
    let (width, squares) = (rest.len() as f32, isa.dot(rest, rest));
    // The scale of `levels`, and their squared length at that scale.
    let fit = |levels: &[f32]| {
        let scale = squares / isa.dot(rest, levels).max(f32::MIN_POSITIVE);
        (scale, scale * scale * isa.dot(levels, levels))
    };
    let variance = |rounded_squares: f32| (rounded_squares - squares) / (width - 1.0);

    let mut levels: Vec<f32> = rest.iter().map(|&x| if x > 0.0 { 1.0 } else { -1.0 }).collect();
    let (sign_scale, sign_squares) = fit(&levels);
    signs::pack_row(band, index, sign_scale, rest);

    let per_step = (NIBBLE_STEP * (squares / width).sqrt()).max(f32::MIN_POSITIVE).recip();
    // Adding 2²³ leaves the nearest whole number in the low bits.
    let code = |x: &f32| {
        ((x * per_step + nibbles::ZERO_CODE).clamp(0.0, 15.0) + 8_388_608.0).to_bits() as u8
    };
    let codes: Vec<u8> = rest.iter().map(code).collect();
    levels.iter_mut().zip(&codes).for_each(|(x, &code)| *x = f32::from(code) - nibbles::ZERO_CODE);
    let (nibble_scale, nibble_squares) = fit(&levels);

    // The kernels keep this scale as an f16, which must not be too small for the largest code.
    let largest = coefficients.iter().fold(0.0, |max, x| x.abs().max(max));
    let step = f16::from_f32(largest / 126.0).max(f16::MIN_POSITIVE).to_f32();
    let amount_rounding = isa.dot(&coefficients, &coefficients) / (127.0 * 127.0);
    let header = Header {
        coefficients: coefficients.map(|x| (x / step).round() as i8),
        coefficient_scale: step,
        coefficient_variance: ROUNDING * (step * step + amount_rounding),
        // A table's entry is rounded once for four columns.
        sign_variance: variance(sign_squares).max(sign_squares / width / 4.0),
        nibble_scale,
        nibble_variance: variance(nibble_squares).max(LEAST_NIBBLE_ERROR * nibble_squares / width),
        padding: [0; 3],
    };
    let (first, row) = record.split_at_mut(size_of::<Header>());
    first.copy_from_slice(bytemuck::bytes_of(&header));
    nibbles::pack_row(&codes, row);
}

/// A hidden state, ready to meet the rows.
#[derive(Default)]
pub struct Query {
    pub amounts: [f32; DIRECTIONS],
    nibbles: nibbles::Query,
    /// The product with the mean row, and room for the errors of float arithmetic.
    offset: f32,
    /// The query's factors of the three variances.
    coefficient_variance: f32,
    sign_variance: f32,
    nibble_variance: f32,
}

impl Query {
    pub fn set(&mut self, isa: Isa, basis: &Basis, mut state: Vec<f32>, tables: &mut Tables) {
        let reach = (isa.dot(&state, &state) * isa.dot(&basis.mean, &basis.mean)).sqrt();
        self.offset = isa.dot(&state, &basis.mean) + 1e-5 * reach;
        self.amounts = basis.split_state(isa, &mut state, &mut Vec::new());
        tables.set(&state);
        self.nibbles.set(&state);

        let rounding = |step: f32| ROUNDING * step * step * state.len() as f32;
        let squares = isa.dot(&state, &state);
        self.coefficient_variance = isa.dot(&self.amounts, &self.amounts);
        self.sign_variance = squares + rounding(tables.step());
        self.nibble_variance = squares + rounding(self.nibbles.step()) / LEAST_NIBBLE_ERROR;
    }

    /// The bound on a logit, from the scan's estimate and the row's factors.
    #[inline(always)]
    pub fn scanned_bound(&self, estimate: f32, [coefficients, signs]: [f32; 2]) -> f32 {
        self.bound(estimate, coefficients * self.coefficient_variance + signs * self.sign_variance)
    }

    /// The bound on a logit, from the row's record.
    #[inline(always)]
    pub fn refined_bound(&self, isa: Isa, record: &[u8]) -> f32 {
        let header = Header::of(record);
        let rest = isa.nibble_product(&record[size_of::<Header>()..], &self.nibbles);
        let main = isa.dot(&header.coefficients.map(f32::from), &self.amounts);
        self.bound(
            header.coefficient_scale * main + header.nibble_scale * rest,
            header.coefficient_variance * self.coefficient_variance
                + header.nibble_variance * self.nibble_variance,
        )
    }

    #[inline(always)]
    fn bound(&self, estimate: f32, variance: f32) -> f32 {
        self.offset + estimate + STANDARD_ERRORS * variance.sqrt()
    }
}
