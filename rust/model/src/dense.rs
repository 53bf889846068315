//! Products of float matrices through the 8-bit kernel, for work that can bear their rounding.
//!
//! That is about three times as fast as floats, and errs by half a percent of a typical result.

use citric_formats::{BLOCK, CodedRow, Format};
use citric_kernels::matrix::{Layout, STRIP, Strip};
use citric_kernels::{Inputs, Isa, Rounding};
use citric_pool::{HugeBuffer, PerWorker, Team};

use crate::Error;
use crate::linear::Workspace;

/// Inputs that meet a strip of weights together.
const TILE_TOKENS: usize = 128;

/// Weights in blocks of 32 bytes, laid out for the kernel.
pub struct ByteMatrix {
    isa: Isa,
    layout: Layout,
    bytes: HugeBuffer,
    /// The largest magnitude. The blocks' scales are halves, so they are kept relative to it.
    unit: f32,
}

impl ByteMatrix {
    pub fn new(isa: Isa, weights: &[f32], cols: usize, team: &Team) -> Result<Self, Error> {
        let layout = Layout::new(isa, Some(Format::Q8), weights.len() / cols, cols);
        let largest = |values: &[f32]| {
            isa.vectorized(
                #[inline(always)]
                || citric_pack::largest_magnitude(values),
            )
        };
        let unit = largest(weights).max(1e-20) / (1 << 20) as f32;
        let mut bytes = HugeBuffer::new(layout.bytes())?;
        let rows = PerWorker::new(team.threads(), || CodedRow::new(Format::Q8, cols));
        team.for_each_chunk(&mut bytes, layout.panel_bytes(), |index, panel, worker| {
            let coded = &mut *rows.get(worker);
            for row in layout.panel_rows(index) {
                isa.vectorized(
                    #[inline(always)]
                    || round_row(&weights[row * cols..][..cols], unit, coded),
                );
                layout.pack_codes(row, coded, panel);
            }
        });
        Ok(Self { isa, layout, bytes, unit })
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.layout.rows(), self.layout.cols()]
    }

    /// `out = inputs × selfᵀ`
    pub fn multiply(&self, inputs: &[f32], out: &mut [f32], team: &Team) {
        self.update(inputs, out, false, team, |out, sums| {
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = self.unit * sum);
        });
    }

    /// `out += inputs × selfᵀ`. With `is_lower`, what lies above the diagonal may be left out.
    pub fn add_product(&self, inputs: &[f32], out: &mut [f32], is_lower: bool, team: &Team) {
        self.update(inputs, out, is_lower, team, |out, sums| {
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out += self.unit * sum);
        });
    }

    fn update(
        &self,
        inputs: &[f32],
        out: &mut [f32],
        is_lower: bool,
        team: &Team,
        job: impl Fn(&mut [f32], &Strip) + Sync,
    ) {
        let ([rows, cols], isa) = (self.shape(), self.isa);
        let width = Rounding::Blocks.row_words(cols);
        let mut words = vec![0.0; inputs.len() / cols * width];
        team.for_each_chunk(&mut words, width, |token, words, _| {
            isa.round(Rounding::Blocks, &inputs[token * cols..][..cols], words);
        });
        let inputs = Inputs::new(&words, cols, Rounding::Blocks);
        let workspaces = PerWorker::new(team.threads(), Workspace::default);
        team.for_each_tile(out, rows, [TILE_TOKENS, STRIP], |mut tile, worker| {
            let (mut workspace, col) = (workspaces.get(worker), tile.cols().start);
            if is_lower && col >= tile.rows().end {
                return;
            }
            let own = inputs.slice(tile.rows());
            let sums = workspace.multiply(0, self.layout, &self.bytes, col / STRIP, own);
            tile.rows().zip(sums).for_each(|(token, sums)| job(tile.row(token), sums));
        });
    }
}

/// Writes the columns of `values`, which has `cols` of them, as the rows of `out`.
pub fn transpose(values: &[f32], cols: usize, out: &mut [f32], team: &Team) {
    /// A cache line of floats.
    const SIDE: usize = 16;
    let rows = values.len() / cols;
    team.for_each_chunk(out, SIDE * rows, |index, out, _| {
        let width = out.len() / rows;
        for first in (0..rows).step_by(SIDE) {
            let mut square = [[0.0; SIDE]; SIDE];
            for (line, row) in square.iter_mut().zip(values[first * cols..].chunks_exact(cols)) {
                line[..width].copy_from_slice(&row[index * SIDE..][..width]);
            }
            for (col, out) in out.chunks_exact_mut(rows).enumerate() {
                out[first..].iter_mut().zip(&square).for_each(|(out, line)| *out = line[col]);
            }
        }
    });
}

#[inline(always)]
fn round_row(weights: &[f32], unit: f32, coded: &mut CodedRow) {
    /// Adding this leaves a small number's nearest integer, plus 128, in the low byte of the sum.
    const ROUNDER: f32 = 12_582_912.0 + 128.0;
    let blocks = weights.chunks(BLOCK).zip(coded.codes.chunks_mut(BLOCK));
    for ((weights, codes), scale) in blocks.zip(&mut coded.scales) {
        let step = citric_pack::largest_magnitude(weights).max(1e-30) / 127.0;
        *scale = step / unit;
        for (code, weight) in codes.iter_mut().zip(weights) {
            *code = (weight / step + ROUNDER).to_bits() as u8;
        }
    }
}
