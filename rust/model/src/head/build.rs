//! Building a sketch from the exact head and a sample of hidden states, and checking it.

use citric_checkpoint::Progress;
use citric_kernels::Isa;
use citric_kernels::signs::{self, BAND};
use citric_pool::Team;
use fastrand::Rng;

use super::sketch::DEFAULT_CANDIDATES;
use super::stored::{Basis, COEFFICIENT_BYTES, Check, DIRECTIONS, Stored};
use super::{ExactHead, Query, SketchHead};
use crate::Error;
use crate::load::report;
use crate::profile::Profile;
use crate::rows::Rows;

/// Every fourth sequence is kept out of the fit, for the check.
const HELD_OUT: usize = 4;
/// The rest of the directions are where the head's rows are largest. On SmolLM2-135M the mix
/// misses a third as often as directions of the states alone.
const STATE_DIRECTIONS: usize = 20;
/// Signs say less about a logit than their unbiased estimate claims, so it is trusted less beside
/// the coefficients. Theory gives 2/π for a typical row and 1 for the best.
const SHRINKAGE: f32 = 0.7;
const SAMPLED_ROWS: usize = 4096;
const POWER_ITERATIONS: usize = 6;
const BANDS_PER_REPORT: usize = 256;

/// The stored form of a sketch. `states` are by sequence.
pub fn build_sketch(
    head: &mut ExactHead,
    states: &[Vec<Vec<f32>>],
    team: &Team,
    progress: &Progress,
) -> Result<Vec<u8>, Error> {
    let (isa, vocab, hidden) = (head.isa, head.tensor.rows(), head.tensor.cols());
    let part = |held_out: bool| {
        let sequences =
            states.iter().enumerate().filter(move |(i, _)| i.is_multiple_of(HELD_OUT) == held_out);
        sequences.flat_map(|(_, states)| states).map(Vec::as_slice).collect::<Vec<_>>()
    };
    let read_row = |row: usize| {
        let mut weights = vec![0.0; hidden];
        head.tensor.read_floats(row, &mut weights);
        weights
    };

    // The mean row adds the same to every logit, so the sketch leaves it out.
    let mut rows: Vec<_> = (0..vocab).step_by(vocab.div_ceil(SAMPLED_ROWS)).map(read_row).collect();
    let mut mean = vec![0.0; hidden];
    rows.iter().for_each(|row| isa.add_scaled(&mut mean, 1.0 / rows.len() as f32, row));
    rows.iter_mut().for_each(|row| isa.add_scaled(row, -1.0, &mean));
    let basis = fit_basis(isa, &part(false), &rows, team);

    let bands = vocab.div_ceil(BAND);
    let (mut coefficients, mut signs) = (Vec::new(), Vec::new());
    for first in (0..bands).step_by(BANDS_PER_REPORT) {
        report(progress, "Sketching the head", first, bands)?;
        let encoded = team.map(BANDS_PER_REPORT.min(bands - first), |band| {
            let first_row = (first + band) * BAND;
            let centred = (first_row..vocab.min(first_row + BAND)).map(|row| {
                let mut row = read_row(row);
                isa.add_scaled(&mut row, -1.0, &mean);
                row
            });
            encode_band(isa, &basis, centred)
        });
        for (band_coefficients, band) in encoded {
            coefficients.extend(band_coefficients);
            signs.extend(band);
        }
    }
    report(progress, "Sketching the head", bands, bands)?;

    let mut stored =
        Stored { check: Check::default(), basis, coefficients: &coefficients, signs: &signs };
    let sketch = SketchHead::new(&stored.to_bytes(), head, DEFAULT_CANDIDATES / 4, team)?;
    stored.check = check(sketch, head, &part(true), team)?;
    Ok(stored.to_bytes())
}

fn fit_basis(isa: Isa, states: &[&[f32]], rows: &[Vec<f32>], team: &Team) -> Basis {
    let hidden = states[0].len();
    let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
    let mut directions = Vec::new();
    add_main_directions(isa, &mut directions, STATE_DIRECTIONS, states, team);
    add_main_directions(isa, &mut directions, DIRECTIONS - STATE_DIRECTIONS, &rows, team);
    let spread = |direction| root_mean_square(states.iter().map(|state| isa.dot(state, direction)));
    let spreads = directions.chunks_exact(hidden).map(spread).collect();
    let mut basis = Basis::new(directions, spreads, vec![1.0; hidden]);

    // The error of the signs is least when both sides are equally large in each coordinate.
    let sizes = |vectors: &[&[f32]]| {
        let rests = team.map(vectors.len(), |i| {
            let mut rest = vectors[i].to_vec();
            basis.remove_directions(isa, &mut rest);
            rest
        });
        let sizes: Vec<_> =
            (0..hidden).map(|dim| root_mean_square(rests.iter().map(|rest| rest[dim]))).collect();
        let floor = 0.1 * root_mean_square(sizes.iter().copied());
        sizes.into_iter().map(move |size| size.max(floor))
    };
    let balance =
        sizes(states).zip(sizes(&rows)).map(|(state, row)| (state / row).sqrt()).collect();
    basis.balance = balance;
    basis
}

/// Never zero, so that it can divide.
fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let len = values.len() as f32;
    (values.map(|x| x * x).sum::<f32>() / len).sqrt().max(1e-12)
}

/// Appends the `count` directions, square to those already there, in which `vectors` are largest.
/// Where the vectors have too few dimensions, the last are zero. This is subspace iteration.
fn add_main_directions(
    isa: Isa,
    directions: &mut Vec<f32>,
    count: usize,
    vectors: &[&[f32]],
    team: &Team,
) {
    let (hidden, rng) = (vectors[0].len(), &mut Rng::with_seed(1));
    let first = directions.len() / hidden;
    directions.extend((0..count * hidden).map(|_| rng.f32() - 0.5));
    for _ in 0..POWER_ITERATIONS {
        team.for_each_chunk(&mut directions[first * hidden..], hidden, |_, direction, _| {
            let old = direction.to_vec();
            direction.fill(0.0);
            vectors
                .iter()
                .for_each(|vector| isa.add_scaled(direction, isa.dot(vector, &old), vector));
        });
        for index in first..first + count {
            let (earlier, direction) =
                directions[..(index + 1) * hidden].split_at_mut(index * hidden);
            // The second pass mends the rounding errors of the first, and finds a dependent vector.
            for least_kept in [0.0, 0.5] {
                for other in earlier.chunks_exact(hidden) {
                    isa.add_scaled(direction, -isa.dot(direction, other), other);
                }
                let length = isa.dot(direction, direction).sqrt();
                isa.scale(direction, if length > least_kept { length.recip() } else { 0.0 });
            }
        }
    }
}

/// The coefficients and the signs of up to a band of rows.
fn encode_band(
    isa: Isa,
    basis: &Basis,
    rows: impl Iterator<Item = Vec<f32>>,
) -> (Vec<u8>, Vec<u8>) {
    let mut coefficients = Vec::with_capacity(BAND * COEFFICIENT_BYTES);
    let (mut band, mut spare) = (vec![0; signs::band_bytes(basis.balance.len())], Vec::new());
    for (index, mut row) in rows.enumerate() {
        let amounts = basis.split_row(isa, &mut row, &mut spare);
        let scale = amounts.iter().fold(1e-20, |max, x| x.abs().max(max)) / 127.0;
        coefficients.extend(scale.to_le_bytes());
        coefficients.extend(amounts.map(|amount| (amount / scale + 128.5) as u8));

        // This is RaBitQ's scale, which makes the estimate unbiased.
        spare.clear();
        spare.extend(row.iter().map(|x| x.signum()));
        let scale = isa.dot(&row, &row) / isa.dot(&row, &spare).max(1e-20);
        signs::pack_row(&mut band, index, SHRINKAGE * scale, &row);
    }
    (coefficients, band)
}

fn check(
    mut sketch: SketchHead,
    head: &mut ExactHead,
    states: &[&[f32]],
    team: &Team,
) -> Result<Check, Error> {
    let (mut check, mut hidden) = (Check::default(), Rows::default());
    let (isa, vocab) = (head.isa, head.tensor.rows());
    for states in states.chunks(32) {
        hidden.reshape(states.len(), states[0].len()).values().copy_from_slice(&states.concat());
        let outputs: Vec<_> = (0..states.len()).collect();
        let best: Vec<_> = head
            .logits(team, &hidden, &outputs)?
            .chunks_exact(vocab)
            .map(|row| isa.max(row))
            .collect();
        let queries: Vec<_> =
            outputs.iter().map(|&output| Query { output, include: &[] }).collect();
        let shortlists = sketch.shortlists(team, head, &hidden, &queries, &mut Profile::default());
        for (shortlist, best) in shortlists.iter().zip(best) {
            check.trials += 1;
            check.misses += u32::from(!shortlist.iter().any(|candidate| candidate.logit == best));
        }
    }
    Ok(check)
}
