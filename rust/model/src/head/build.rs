//! Building a sketch from the exact head and a sample of hidden states.

use citric_kernels::signs::{self, BAND};
use citric_pack::{Progress, report};
use citric_pool::Team;

use super::basis::Basis;
use super::check::Check;
use super::record::{self, record_bytes};
use super::stored::Stored;
use super::{ExactHead, SketchHead};
use crate::Error;
use crate::rows::Rows;

/// States that are kept out of the fit, for the check.
const HELD_OUT: usize = 16;
const SAMPLED_ROWS: usize = 2048;
const BANDS_PER_REPORT: usize = 128;
const STAGE: &str = "Sketching the head";

/// The stored form of a sketch.
pub fn build_sketch(
    head: &mut ExactHead,
    mut states: Rows,
    team: &Team,
    progress: &Progress,
) -> Result<Vec<u8>, Error> {
    let stored = Stored { vocab: head.vocab_size(), width: head.width() };
    report(progress, STAGE, 0, stored.vocab)?;

    let stride = states.len().div_ceil(HELD_OUT).max(2);
    let (held_out, fitted): (Vec<_>, Vec<_>) =
        (0..states.len()).partition(|state| state.is_multiple_of(stride));
    head.round(team, &states, &fitted);
    let inputs = (0..fitted.len()).map(|row| head.input(row)).collect();
    let tokens = (0..stored.vocab).step_by(stored.vocab.div_ceil(SAMPLED_ROWS));
    let rows = tokens.map(|token| head.row(token)).collect::<Result<_, _>>()?;
    let basis = Basis::fit(head.isa, inputs, rows, team);

    let mut bytes = stored.blank(&basis);
    encode_rows(head, &basis, stored, &mut bytes, team, progress)?;

    states.keep(&Vec::from_iter(held_out.iter().map(|&state| state..state + 1)));
    let check = Check::run(&mut SketchHead::new(&*bytes, head, team)?, head, &states, team);
    Stored::set_checked_cost(&mut bytes, check.cost);
    report(progress, STAGE, stored.vocab, stored.vocab)?;
    Ok(bytes)
}

fn encode_rows(
    head: &ExactHead,
    basis: &Basis,
    stored: Stored,
    bytes: &mut [u8],
    team: &Team,
    progress: &Progress,
) -> Result<(), Error> {
    let (isa, record_bytes) = (head.isa, record_bytes(stored.width));
    let (records, signs) = bytes.split_at_mut(stored.record_bytes());
    let bands = records.chunks_mut(BAND * record_bytes);
    let bands = bands.zip(signs.chunks_mut(signs::band_bytes(stored.width)));
    let mut bands: Vec<_> = (0..).step_by(BAND).zip(bands).map(|band| (band, Ok(()))).collect();
    for bands in bands.chunks_mut(BANDS_PER_REPORT) {
        report(progress, STAGE, bands[0].0.0, stored.vocab)?;
        team.for_each_mut(bands, |_, ((first, (records, band)), outcome), _| {
            let (mut records, spare) =
                (records.chunks_mut(record_bytes).enumerate(), &mut Vec::new());
            *outcome = records.try_for_each(|(index, record)| {
                let mut row = head.row(*first + index)?;
                let coefficients = basis.split_row(isa, &mut row, spare);
                record::encode(isa, coefficients, &row, record, band, index);
                Ok::<_, Error>(())
            });
        });
    }
    bands.into_iter().try_for_each(|(_, outcome)| outcome)
}
