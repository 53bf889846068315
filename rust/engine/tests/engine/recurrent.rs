//! States that cannot be cut back: their memory, and their snapshots.

use citric_engine::{Engine, Error, Params, Settings};

use crate::fake::{Fake, PAGE_BYTES, text};
use crate::{GLOBAL, generate, plain, usage, with_pages};

const STATE_PAGES: usize = 5;

fn start(settings: Settings) -> Engine {
    Fake::new(GLOBAL).with_state(STATE_PAGES).start(settings)
}

/// The tokens that each prompt finds cached. Its reply must be that of an empty cache.
fn cached<const N: usize>(engine: &Engine, prompts: [Vec<u32>; N]) -> [usize; N] {
    let cold = start(Settings { prefix_cache: false, ..Settings::default() });
    prompts.map(|prompt| {
        let (tokens, stats) = generate(engine, &prompt, plain(20));
        assert_eq!(tokens, generate(&cold, &prompt, plain(20)).0);
        stats.cached_tokens
    })
}

#[test]
fn the_state_counts_against_the_budget() {
    let engine = start(with_pages(STATE_PAGES + 4));
    let refusal = Error::OverBudget {
        tokens: 129,
        needed_bytes: (STATE_PAGES + 5) * PAGE_BYTES,
        budget_bytes: (STATE_PAGES + 4) * PAGE_BYTES,
        capacity: 128,
    };
    assert_eq!(engine.submit(text(0, 100), plain(29)).err(), Some(refusal));
    assert_eq!(generate(&engine, &text(0, 100), plain(28)).0.len(), 28);
}

#[test]
fn a_turn_that_drops_the_opening_of_the_reply_starts_from_just_before_it() {
    for (len, expected) in [(610, 576), (630, 608)] {
        let next_turn = [text(0, len - 4), text(1, 40)].concat();
        assert_eq!(cached(&start(Settings::default()), [text(0, len), next_turn]), [0, expected]);
    }
}

#[test]
fn a_turn_that_keeps_the_reply_starts_within_it() {
    let engine = start(Settings::default());
    let (reply, _) = generate(&engine, &text(0, 100), plain(700));
    let pages = 799 / 32 + 2 * STATE_PAGES;
    assert_eq!(usage(&engine).kv_cached_bytes, pages * PAGE_BYTES, "older snapshots are replaced");
    assert_eq!(cached(&engine, [[text(0, 100), reply, text(1, 20)].concat()]), [768]);
}

#[test]
fn questions_on_one_text_come_to_start_at_its_end() {
    let questions = [1, 2, 3].map(|seed| [text(0, 600), text(seed, 80)].concat());
    assert_eq!(cached(&start(Settings::default()), questions), [0, 512, 576]);
}

#[test]
fn requests_that_arrive_together_compute_their_common_prefix_once() {
    let mut fake = Fake::new(GLOBAL).with_state(STATE_PAGES);
    let gate = fake.gate();
    let engine = fake.start(Settings { step_tokens: 32, ..Settings::default() });
    let submit = |seed| engine.submit([text(0, 100), text(seed, 80)].concat(), plain(1)).unwrap();
    let requests = [1, 2, 3].map(submit);
    drop(gate);
    let cached = requests.map(|request| {
        request.result().unwrap();
        request.stats().unwrap().cached_tokens
    });
    assert_eq!(cached, [0, 96, 96]);
}

#[test]
fn a_snapshot_is_taken_over_where_a_copy_does_not_fit() {
    let mut fake = Fake::new(GLOBAL).with_state(STATE_PAGES);
    let gate = fake.gate();
    let engine = fake.start(with_pages(2 * STATE_PAGES + 6));
    let first = engine.submit(text(0, 120), plain(1)).unwrap();
    gate.hold();
    gate.step();
    // Both start in the step after the first has ended, and leave no room for a third state.
    let other = engine.submit(text(5, 1), Params { prefix_cache: false, ..plain(9) }).unwrap();
    let second = engine.submit(text(0, 120), plain(1)).unwrap();
    drop(gate);
    assert_eq!(second.result().unwrap().tokens, first.result().unwrap().tokens);
    assert_eq!(second.stats().unwrap().cached_tokens, 96);
    other.result().unwrap();
}

#[test]
fn each_ending_is_scored_from_the_state_at_the_end_of_the_context() {
    let endings = [text(1, 50), text(2, 1), text(3, 9)];
    for (context, step_tokens) in [(1, 256), (2, 256), (70, 256), (64, 7)] {
        let engine = start(Settings { step_tokens, ..with_pages(2 * STATE_PAGES + 4) });
        let score = |endings| engine.score_endings(text(0, context), endings, 0).unwrap().get();
        let apart = endings.chunks(1).flat_map(|ending| score(ending).unwrap());
        assert_eq!(score(&endings).unwrap(), Vec::from_iter(apart));
        engine.clear_cache().unwrap().get().unwrap();
        assert_eq!(usage(&engine).kv_bytes, 0);
    }
}

#[test]
fn endings_start_from_a_snapshot_of_their_context() {
    let endings = [text(1, 50), text(2, 1), text(3, 9)];
    let engine = start(Settings { step_tokens: 1, ..Settings::default() });
    let score = || engine.score_endings(text(0, 90), &endings, 0).unwrap().get().unwrap();
    let (cold, steps) = (score(), usage(&engine).steps);
    assert_eq!(score(), cold);
    assert_eq!(usage(&engine).steps - steps, steps - 64);
}

#[test]
fn a_cancelled_request_gives_its_state_back() {
    let mut fake = Fake::new(GLOBAL).with_state(STATE_PAGES);
    let gate = fake.gate();
    let engine = fake.start(Settings { prefix_cache: false, ..Settings::default() });
    let request = engine.submit(text(0, 40), plain(500)).unwrap();
    gate.hold();
    drop((request, gate));
    let usage = usage(&engine);
    assert_eq!((usage.kv_bytes, usage.kv_peak_bytes), (0, (STATE_PAGES + 2) * PAGE_BYTES));
}
