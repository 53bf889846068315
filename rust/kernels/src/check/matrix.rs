//! References for the matrix products and the rounding of their inputs.

use citric_formats::{BLOCK, CodedRow, Format, GROUP};
use fastrand::Rng;
use half::f16;

use super::case::{Case, Outcome, uniform};
use crate::matrix::{Layout, Piece, STRIP, Scratch};
use crate::nibbles;
use crate::signs::{self, BAND, Tables};
use crate::{Floats, Inputs, Isa, Rounding};

/// Random codes and scales. An extreme row has only the lowest code, or only the highest.
pub fn random_row(format: Format, cols: usize, extreme: bool, rng: &mut Rng) -> CodedRow {
    let mut row = CodedRow::new(format, cols);
    let edge = format.max_code() * rng.u8(0..2);
    row.codes.fill_with(|| if extreme { edge } else { rng.u8(0..=format.max_code()) });
    for scale in row.scales.iter_mut().chain(&mut row.mins) {
        *scale = f16::from_f32((0.5 + rng.f32()) / f32::from(format.max_code())).to_f32();
    }
    if format == Format::Fp4 {
        row.scales.fill_with(|| 2_f32.powi(rng.i32(-6..0)));
    }
    let range = match format {
        Format::Q2Affine => 0..=15,
        Format::Q4Affine | Format::Q5Affine => 0..=63,
        _ => -128..=127,
    };
    row.sub_scales
        .iter_mut()
        .chain(&mut row.sub_mins)
        .for_each(|scale| *scale = rng.i8(range.clone()));
    row.offsets.fill_with(|| rng.f32() - 0.5);
    // Mostly small, or the largest would hide the others and the codes.
    let most = if extreme { 126 } else { 60 };
    row.residuals.fill_with(|| rng.u8(0..=most) | rng.u8(0..2) << 7);
    row
}

/// Extreme activations round to 127 everywhere, or to -127.
fn activations(case: Case, rng: &mut Rng) -> Vec<f32> {
    match case.extreme {
        true => vec![if rng.bool() { 3.0 } else { -3.0 }; case.cols],
        false => uniform(rng, case.cols, 3.0),
    }
}

pub fn rounding(isa: Isa, rounding: Rounding, case: Case, rng: &mut Rng) -> Outcome {
    // With 127 as the largest, the halves are exact ties.
    let tie = |col: usize| if col.is_multiple_of(BLOCK) { 127.0 } else { col as f32 % 9.0 - 4.5 };
    let x = if case.extreme { (0..case.cols).map(tie).collect() } else { activations(case, rng) };
    let mut words = vec![0.0; rounding.row_words(x.len())];
    isa.round(rounding, &x, &mut words);

    let mut expected = Vec::new();
    let span = match rounding {
        Rounding::Blocks => BLOCK,
        Rounding::Groups => GROUP,
        _ => x.len(),
    };
    for group in x.chunks(span) {
        let factor = 127.0 / group.iter().fold(1e-5, |max, x| x.abs().max(max));
        expected.extend(group.iter().map(|x| f64::from((x * factor).round_ties_even() / factor)));
    }
    Outcome {
        got: Inputs::new(&words, x.len(), rounding)
            .values(0)
            .into_iter()
            .map(|x| x as f32)
            .collect(),
        expected,
    }
}

pub fn product(
    isa: Isa,
    format: Option<Format>,
    rounding: Rounding,
    case: Case,
    rng: &mut Rng,
) -> Outcome {
    let Case { rows, cols, tokens, .. } = case;
    let layout = Layout::new(isa, format, rows, cols);
    let rounding = match format.map_or(0, |format| format.float_cols(cols).iter().sum()) {
        0 => rounding,
        floats => Rounding::BlocksAndFloats(floats),
    };
    let width = cols + rounding.floats();
    let mut storage = Floats::default();
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(storage.resize(layout.bytes() / 4));
    let mut weights = vec![vec![0.0; width]; rows];
    for (index, panel) in bytes.chunks_exact_mut(layout.panel_bytes()).enumerate() {
        for row in layout.panel_rows(index) {
            // A row's values must not depend on the order in which a backend packs.
            let rng = &mut Rng::with_seed(case.seed ^ (row as u64 + 1) << 32);
            if let Some(format) = format {
                let coded = random_row(format, cols, case.extreme, rng);
                coded.dequantize(format, &mut weights[row]);
                layout.pack_codes(row, &coded, panel);
            } else {
                weights[row] = uniform(rng, cols, 1.0);
                layout.pack_floats(row, &weights[row], panel);
            }
        }
    }
    let mut words = vec![0.0; tokens * rounding.row_words(cols)];
    for row in words.chunks_exact_mut(rounding.row_words(cols)) {
        isa.round(rounding, &activations(Case { cols: width, ..case }, rng), row);
    }

    let (inputs, scratch) = (Inputs::new(&words, cols, rounding), &mut Scratch::default());
    let decoded: Vec<_> = (0..tokens).map(|token| inputs.values(token)).collect();
    let mut outcome = Outcome::default();
    for (strip, weights) in weights.chunks(STRIP).enumerate() {
        let (mut together, mut alone) = (vec![[0.0; STRIP]; tokens], [[0.0; STRIP]]);
        layout.multiply(bytes, strip, inputs, &mut together, scratch);
        for (token, x) in decoded.iter().enumerate() {
            let input = inputs.slice(token..token + 1);
            layout.multiply(bytes, strip, input, &mut alone, scratch);
            // The second token is done again, in halves.
            for half in (0..2).filter(|_| token == 1) {
                let (piece, mut sums) = (Piece { strip, half: Some(half) }, [[0.0; STRIP]]);
                layout.multiply(bytes, piece, input, &mut sums, scratch);
                let rows = half * STRIP / 2..(half + 1) * STRIP / 2;
                alone[0][rows.clone()].copy_from_slice(&sums[0][rows]);
            }
            for (row, weights) in weights.iter().enumerate() {
                // A result that depends on its batch is as wrong as can be.
                let same = together[token][row].to_bits() == alone[0][row].to_bits();
                outcome.got.push(if same { alone[0][row] } else { f32::NAN });
                outcome.expected.push(weights.iter().zip(x).map(|(&w, x)| f64::from(w) * x).sum());
            }
        }
    }
    outcome
}

pub fn signs(isa: Isa, case: Case, rng: &mut Rng) -> Outcome {
    let (rows, cols) = (case.rows.next_multiple_of(BAND), case.cols.next_multiple_of(BLOCK));
    let queries: Vec<_> =
        (0..case.tokens).map(|_| activations(Case { cols, ..case }, rng)).collect();
    let mut bands = vec![0; rows / BAND * signs::band_bytes(cols)];
    let mut got = uniform(rng, queries.len() * rows, 1.0);
    let mut expected: Vec<f64> = got.iter().map(|&start| start.into()).collect();
    for row in 0..rows {
        let (scale, weights) = (0.5 + rng.f32(), activations(Case { cols, ..case }, rng));
        let band = &mut bands[row / BAND * signs::band_bytes(cols)..];
        signs::pack_row(band, row % BAND, scale, &weights);
        for (index, query) in queries.iter().enumerate() {
            let dot: f32 = weights.iter().zip(query).map(|(w, x)| w.signum() * x).sum();
            expected[index * rows + row] += f64::from(scale * dot);
        }
    }
    let mut tables: Vec<_> = queries.iter().map(|_| Tables::default()).collect();
    tables.iter_mut().zip(&queries).for_each(|(tables, query)| tables.set(query));
    isa.add_sign_products(&bands, &tables, &mut got);
    Outcome { got, expected }
}

pub fn nibbles(isa: Isa, case: Case, rng: &mut Rng) -> Outcome {
    // Whole numbers up to 127 lose nothing to rounding.
    let mut value = || if case.extreme { 127.0 } else { f32::from(rng.i8(-127..)) };
    let x: Vec<f32> = (0..case.cols).map(|col| if col == 0 { 127.0 } else { value() }).collect();
    let (mut query, mut outcome) = (nibbles::Query::default(), Outcome::default());
    query.set(&x);
    for _ in 0..case.rows {
        let codes: Vec<u8> =
            x.iter().map(|_| if case.extreme { 15 } else { rng.u8(..16) }).collect();
        let mut row = vec![0; nibbles::row_bytes(case.cols)];
        nibbles::pack_row(&codes, &mut row);
        let products =
            codes.iter().zip(&x).map(|(&code, &x)| (f64::from(code) - 7.5) * f64::from(x));
        outcome.got.push(isa.nibble_product(&row, &query));
        outcome.expected.push(products.sum());
    }
    outcome
}
