//! The KV budget and prefix reuse.

use citric_engine::{Error, Params, Settings};

use crate::fake::{Fake, PAGE_BYTES, text};
use crate::{GLOBAL, MIXED, generate, plain, usage, with_pages};

#[test]
fn a_request_that_can_never_fit_is_refused_at_once() {
    let engine = Fake::new(GLOBAL).start(with_pages(4));
    let refusal = Error::OverBudget {
        tokens: 129,
        needed_bytes: 5 * PAGE_BYTES,
        budget_bytes: 4 * PAGE_BYTES,
        capacity: 128,
    };
    assert_eq!(engine.submit(text(0, 100), plain(29)).err(), Some(refusal.clone()));
    assert_eq!(engine.logits(text(0, 129)).err(), Some(refusal));
    assert_eq!(generate(&engine, &text(0, 100), plain(28)).0.len(), 28);
}

#[test]
fn a_window_runs_for_ever_in_a_few_pages() {
    let roomy = Fake::new(&[Some(40)]).start(Settings::default());
    let tight = Fake::new(&[Some(40)]).start(with_pages(3));
    let [expected, found] =
        [roomy, tight].map(|engine| generate(&engine, &text(0, 400), plain(600)).0);
    assert_eq!(found, expected);
}

#[test]
fn pages_that_slide_out_of_a_window_are_freed() {
    let fake = Fake::new(MIXED);
    let log = fake.log();
    generate(
        &fake.start(Settings { prefix_cache: false, ..Settings::default() }),
        &[1],
        plain(639),
    );
    assert_eq!(log.lock().unwrap().peak_pages, 20 + 2);
}

#[test]
fn a_second_turn_reuses_the_prompt_and_the_reply() {
    for windows in [GLOBAL, MIXED, &[Some(100)]] {
        let engine = Fake::new(windows).start(Settings::default());
        let (reply, first) = generate(&engine, &text(0, 300), plain(100));
        let (_, second) = generate(&engine, &[text(0, 300), reply, text(1, 20)].concat(), plain(1));
        assert_eq!((first.cached_tokens, second.cached_tokens), (0, 384));
    }
}

#[test]
fn a_prefix_whose_window_is_gone_is_recomputed_and_then_kept() {
    // Room for the global pages and a few more, so the window's old pages get evicted.
    let engine = Fake::new(MIXED).start(Settings { step_tokens: 32, ..with_pages(26) });
    let cold = Fake::new(MIXED).start(Settings { prefix_cache: false, ..Settings::default() });
    let cached = [1, 2, 3].map(|seed| {
        let prompt = [text(0, 100), text(seed, if seed == 1 { 540 } else { 200 })].concat();
        let (tokens, stats) = generate(&engine, &prompt, plain(10));
        assert_eq!(tokens, generate(&cold, &prompt, plain(10)).0);
        stats.cached_tokens
    });
    assert_eq!(cached, [0, 0, 96]);
}

#[test]
fn eviction_shortens_the_prefix_that_was_used_longest_ago() {
    let engine = Fake::new(GLOBAL).start(with_pages(10));
    let cached = [0, 1, 0, 2, 0, 1]
        .map(|seed| generate(&engine, &text(seed, 129), plain(1)).1.cached_tokens);
    assert_eq!(cached, [0, 0, 128, 0, 128, 32]);
}

#[test]
fn a_request_can_stay_out_of_the_prefix_cache() {
    let engine = Fake::new(GLOBAL).start(Settings::default());
    let private = Params { prefix_cache: false, ..plain(1) };
    generate(&engine, &text(0, 100), private.clone());
    assert_eq!(usage(&engine).kv_bytes, 0);
    generate(&engine, &text(0, 100), plain(1));
    assert_eq!(usage(&engine).kv_cached_bytes, 3 * PAGE_BYTES);
    assert_eq!(generate(&engine, &text(0, 100), private).1.cached_tokens, 0);
}

#[test]
fn idle_prefixes_are_capped_under_the_default_budget() {
    let mut fake = Fake::new(GLOBAL);
    fake.page_bytes = 1 << 20;
    let engine = fake.start(Settings::default());
    for seed in 0..12 {
        generate(&engine, &text(seed, 1000), plain(1));
    }
    assert!(usage(&engine).kv_cached_bytes <= 256 << 20);
    assert_eq!(generate(&engine, &text(11, 1000), plain(1)).1.cached_tokens, 992);
}
