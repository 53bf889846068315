//! The reference for the delta rule.

use fastrand::Rng;

use super::case::{Case, Outcome, uniform};
use crate::delta::{DeltaHead, Gates, MAX_PENDING, Tokens};
use crate::{Floats, Isa};

struct Token {
    query: Vec<f32>,
    key: Vec<f32>,
    value: Vec<f32>,
    gates: Gates,
}

/// Runs a sequence whole, and again in steps that each end in tokens which are then rejected.
pub fn recurrence(isa: Isa, case: Case, rng: &mut Rng) -> Outcome {
    let head = DeltaHead { isa, key_dim: case.rows, value_dim: case.cols % 150 + 1 };
    let random = |rng: &mut Rng| {
        let decay = if case.extreme { f32::from(rng.u8(0..4) > 0) } else { 1.0 - 0.2 * rng.f32() };
        Token {
            query: uniform(rng, head.key_dim, 1.0),
            key: uniform(rng, head.key_dim, (head.key_dim as f32).sqrt().recip()),
            value: uniform(rng, head.value_dim, 1.0),
            gates: Gates { decay, strength: rng.f32() },
        }
    };
    let tokens: Vec<_> = (0..3 * case.tokens).map(|_| random(rng)).collect();
    let whole = run(head, &mut vec![0.0; head.state_len()], tokens.iter(), 0, 1);

    let (mut state, mut stepped) = (vec![0.0; head.state_len()], Vec::new());
    let (mut rest, mut accepted) = (&tokens[..], 0);
    while !rest.is_empty() {
        let kept = rest.split_off(..rng.usize(0..=rest.len().min(12))).expect("it is no longer");
        let least = usize::from(kept.is_empty());
        let rejected: Vec<_> = (0..rng.usize(least..4)).map(|_| random(rng)).collect();
        let pending =
            rng.usize(rejected.len().max(1)..=MAX_PENDING.min(kept.len() + rejected.len()));
        let outputs = run(head, &mut state, kept.iter().chain(&rejected), accepted, pending);
        stepped.extend_from_slice(&outputs[..kept.len() * head.value_dim]);
        accepted = pending - rejected.len();
    }
    // A result that depends on the steps is as wrong as can be.
    let got = whole.into_iter().zip(stepped).map(|(a, b)| if a == b { a } else { f32::NAN });
    Outcome { got: got.collect(), expected: reference(head, &tokens) }
}

fn run<'a>(
    head: DeltaHead,
    state: &mut [f32],
    tokens: impl Iterator<Item = &'a Token>,
    accepted: usize,
    pending: usize,
) -> Vec<f32> {
    let (mut queries, mut keys, mut values, mut gates) = (vec![], vec![], vec![], vec![]);
    for token in tokens {
        queries.extend_from_slice(&token.query);
        keys.extend_from_slice(&token.key);
        gates.push(token.gates);
        values.extend_from_slice(&token.value);
        values.resize(gates.len() * head.row_len(), 0.0);
    }
    let (queries, keys, gates) = (&queries, &keys, &gates);
    let tokens = Tokens { queries, keys, gates, values: &mut values, accepted, pending };
    head.advance(state, tokens, &mut Floats::default());
    values.chunks(head.row_len()).flat_map(|row| &row[..head.value_dim]).copied().collect()
}

fn reference(head: DeltaHead, tokens: &[Token]) -> Vec<f64> {
    let dot = |column: &[f64], x: &[f32]| -> f64 {
        column.iter().zip(x).map(|(entry, &x)| entry * f64::from(x)).sum()
    };
    let (mut columns, mut outputs) = (vec![vec![0.0; head.key_dim]; head.value_dim], Vec::new());
    for Token { query, key, value, gates } in tokens {
        for (column, &value) in columns.iter_mut().zip(value) {
            column.iter_mut().for_each(|entry| *entry *= f64::from(gates.decay));
            let change = f64::from(gates.strength) * (f64::from(value) - dot(column, key));
            column.iter_mut().zip(key).for_each(|(entry, &k)| *entry += f64::from(k) * change);
            outputs.push(dot(column, query));
        }
    }
    outputs
}
