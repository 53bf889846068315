//! What a reader gets.

use std::sync::Arc;
use std::time::Duration;

use citric_engine::{Doorbell, Finish, Params, Settings, Speculate};

use crate::fake::{CONTEXT, Fake, text};
use crate::{GLOBAL, MIXED, generate, plain};

#[test]
fn a_reply_ends_when_the_context_is_full() {
    let engine = Fake::new(GLOBAL).start(Settings::default());
    for room in [0, 1, 4] {
        let params = Params { speculate: Speculate::Fixed(8), ..plain(usize::MAX) };
        let update = engine.submit(text(0, CONTEXT - room), params).unwrap().result().unwrap();
        assert_eq!((update.tokens.len(), update.finish), (room, Some(Finish::Length)));
    }
}

#[test]
fn a_stop_token_that_the_drafter_foresees_ends_the_reply() {
    let engine = Fake::new(MIXED).start(Settings::default());
    let drafting = Params { speculate: Speculate::Fixed(8), ..plain(40) };
    let (tokens, _) = generate(&engine, &text(0, 28), drafting.clone());
    for &stop in &tokens {
        let params = Params { stop_tokens: vec![stop], ..drafting.clone() };
        let update = engine.submit(text(0, 28), params).unwrap().result().unwrap();
        assert_eq!(update.tokens, tokens.split(|&token| token == stop).next().unwrap());
        assert_eq!(update.finish, Some(Finish::Stop(stop)));
    }
}

#[test]
fn each_step_yields_one_token_and_the_accepted_ones() {
    let engine = Fake::new(GLOBAL).start(Settings::default());
    let (_, stats) =
        generate(&engine, &text(0, 50), Params { speculate: Speculate::Fixed(3), ..plain(200) });
    assert_eq!((stats.prompt_tokens, stats.generated_tokens), (50, 200));
    assert_eq!(stats.steps + stats.accepted_tokens, 200);
    assert!(0 < stats.accepted_tokens && stats.accepted_tokens < stats.drafted_tokens);
    assert!(stats.drafted_tokens <= 3 * stats.steps);
}

#[test]
fn seeded_replies_repeat_and_unseeded_ones_differ() {
    let engine = Fake::new(GLOBAL).start(Settings::default());
    let reply = |seed| generate(&engine, &[1], Params { temperature: 1.0, seed, ..plain(40) }).0;
    assert_eq!(reply(Some(0)), reply(Some(0)));
    assert_ne!(reply(Some(0)), reply(Some(1)));
    assert_ne!(reply(None), reply(None));
}

#[test]
fn a_doorbell_names_the_requests_with_news() {
    let mut fake = Fake::new(GLOBAL);
    let gate = fake.gate();
    let engine = fake.start(Settings::default());
    let doorbell = Arc::new(Doorbell::new().unwrap());
    let ring = || doorbell.wait(Duration::ZERO).unwrap();

    let early = engine.submit(text(0, 5), plain(9)).unwrap();
    gate.hold();
    early.notify(doorbell.clone(), 7).unwrap();
    let late = engine.submit(text(1, 5), plain(9)).unwrap();
    let before = ring();
    gate.step();
    let (first, again) = (ring(), ring());
    gate.step();
    late.notify(doorbell.clone(), 3).unwrap();
    let both = ring();
    drop(gate);
    assert_eq!([before, first, again, both], [None, Some(vec![7]), None, Some(vec![3, 7])]);
}
