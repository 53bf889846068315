//! Which head serves a row, and what that asks of the model.

use std::time::Duration;

use citric_engine::{Error, Params, Settings, Speculate};

use crate::fake::{Fake, SLICES, text};
use crate::{GLOBAL, generate, plain};

/// A model whose sketch never gives up.
fn sketched() -> Fake {
    let mut fake = Fake::new(GLOBAL);
    (fake.has_sketch, fake.rescoring_cost) = (true, 0.0);
    fake
}

#[test]
fn only_log_probabilities_need_the_exact_head() {
    let sampled = |top_k| Params { temperature: 1.0, top_k, seed: Some(0), ..plain(1) };
    for (params, uses_sketch) in [
        (Params { top_k: 0, ..plain(1) }, true),
        (sampled(40), true),
        (sampled(90), true),
        (sampled(0), true),
        (Params { min_p: 0.1, presence_penalty: 1.0, ..sampled(0) }, true),
        (Params { logprobs: Some(0), ..plain(1) }, false),
        (Params { exact_head: true, ..plain(1) }, false),
    ] {
        let fake = sketched();
        let log = fake.log();
        generate(&fake.start(Settings::default()), &[1], params);
        let log = log.lock().unwrap();
        let expected = if uses_sketch { (1, 0, 0) } else { (0, 1, SLICES) };
        assert_eq!((log.sketch_rows, log.exact_rows, log.slices.len()), expected);
    }
}

#[test]
fn a_position_that_is_too_dear_goes_to_the_exact_head_and_is_counted() {
    let (expected, _) = generate(&Fake::new(GLOBAL).start(Settings::default()), &[1], plain(20));
    for (cost, fallbacks) in [(0.0, 0), (1.0, 20)] {
        let mut fake = sketched();
        fake.rescoring_cost = cost;
        let (tokens, stats) = generate(&fake.start(Settings::default()), &[1], plain(20));
        assert_eq!((&tokens, stats.steps), (&expected, 20));
        assert_eq!(stats.sketch.fallback_positions, fallbacks);
        assert_eq!(stats.sketch.rescored_rows >= 20, fallbacks == 0);
    }
}

#[test]
fn streams_go_on_while_the_exact_head_is_laid_out() {
    let mut fake = sketched();
    fake.slice_time = Duration::from_millis(100);
    let (gate, log) = (fake.gate(), fake.log());
    let engine = fake.start(Settings::default());
    let stream = engine.submit(text(0, 5), plain(500)).unwrap();
    gate.hold();
    let waiting = engine.submit(text(1, 5), Params { logprobs: Some(1), ..plain(3) }).unwrap();
    let score = engine.score(text(2, 9)).unwrap();
    drop(gate);
    assert_eq!(waiting.result().unwrap().logprobs.len(), 3);
    assert_eq!((score.get().unwrap().len(), stream.result().unwrap().tokens.len()), (8, 500));
    let mut steps = log.lock().unwrap().slices.clone();
    steps.dedup();
    assert!(steps.len() >= SLICES - 1, "the slices came before the steps {steps:?}");
}

#[test]
fn a_draft_shares_one_scan_and_is_rescored_only_while_it_is_right() {
    let mut fake = sketched();
    let (gate, log) = (fake.gate(), fake.log());
    let engine = fake.start(Settings::default());
    let request = engine
        .submit(text(0, 200), Params { speculate: Speculate::Fixed(5), ..plain(800) })
        .unwrap();
    // Dropped before the engine, which waits for the step that the gate holds.
    let gate = { gate };
    gate.hold();
    let (mut accepted, mut skipped) = (0, 0);
    for step in 1..=60 {
        gate.step();
        let (stats, log) = (request.stats().unwrap(), log.lock().unwrap());
        let rescored = Vec::from_iter(log.rescored.iter().copied());
        assert_eq!(rescored, Vec::from_iter(0..=stats.accepted_tokens - accepted));
        assert_eq!(log.scans, step);
        (accepted, skipped) = (stats.accepted_tokens, stats.drafted_tokens - stats.accepted_tokens);
    }
    assert!(accepted > 0 && skipped > 0);
}

#[test]
fn the_comparison_counts_what_wrong_bounds_miss() {
    let exact = Fake::new(GLOBAL).start(Settings::default());
    assert_eq!(exact.compare_heads(vec![1]).err(), Some(Error::NoSketch));

    for (margin, is_right) in [(0.0, true), (-5.0, false)] {
        let mut fake = sketched();
        fake.margin = margin;
        let found =
            fake.start(Settings::default()).compare_heads(text(0, 1000)).unwrap().get().unwrap();
        assert_eq!(found.positions, 1000);
        for misses in
            [found.greedy_misses, found.sampled_misses, found.full_misses, found.nucleus_misses]
        {
            assert_eq!(misses == 0, is_right, "{found:?}");
        }
    }
}
