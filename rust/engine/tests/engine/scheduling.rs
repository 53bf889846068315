//! Who runs when.

use std::time::Duration;

use citric_engine::{Finish, Settings};

use crate::fake::{Fake, text};
use crate::{GLOBAL, plain, usage, with_pages};

#[test]
fn a_stream_flows_and_a_question_passes_while_a_long_prompt_is_read() {
    let mut fake = Fake::new(GLOBAL);
    let (gate, log) = (fake.gate(), fake.log());
    let engine = fake.start(Settings::default());
    let _stream = engine.submit(text(0, 5), plain(500)).unwrap();
    gate.hold();
    let _book = engine.submit(text(1, 900), plain(1)).unwrap();
    let _question = engine.submit(text(2, 20), plain(1)).unwrap();
    gate.step();
    gate.step();
    let steps = log.lock().unwrap().steps.clone();
    drop(gate);
    assert_eq!(steps[1..], [vec![(5, 1), (0, 44), (0, 20)], vec![(6, 1), (44, 64)]]);
}

#[test]
fn a_cancelled_request_takes_no_further_step() {
    let mut fake = Fake::new(GLOBAL);
    let (gate, log) = (fake.gate(), fake.log());
    let engine = fake.start(Settings { prefix_cache: false, ..with_pages(24) });
    let decoding = engine.submit(text(0, 5), plain(500)).unwrap();
    gate.hold();
    let reading = engine.submit(text(1, 600), plain(1)).unwrap();
    let queued = engine.submit(text(2, 600), plain(1)).unwrap();
    gate.step();

    decoding.cancel();
    drop((reading, queued));
    let update = decoding.result().unwrap();
    drop(gate);
    assert_eq!((update.tokens.len(), update.finish), (1, Some(Finish::Cancelled)));
    let usage = usage(&engine);
    assert_eq!((usage.running, usage.waiting, usage.kv_bytes), (0, 0, 0));
    assert_eq!(log.lock().unwrap().steps[1..], [vec![(5, 1), (0, 64)]]);
    assert!(decoding.result().unwrap().tokens.is_empty());
}

#[test]
fn small_requests_do_not_overtake_a_large_one_that_waits_for_memory() {
    let mut fake = Fake::new(GLOBAL);
    let (gate, log) = (fake.gate(), fake.log());
    let engine = fake.start(with_pages(8));
    let _first = engine.submit(text(0, 5), plain(3)).unwrap();
    gate.hold();
    let _large = engine.submit(text(1, 250), plain(1)).unwrap();
    let small = engine.submit(text(2, 7), plain(1)).unwrap();
    drop(gate);
    small.result().unwrap();
    assert_eq!(log.lock().unwrap().steps, [[(0, 5)], [(5, 1)], [(6, 1)], [(0, 250)], [(0, 7)]]);
}

#[test]
fn a_large_max_tokens_reserves_nothing() {
    let mut fake = Fake::new(GLOBAL);
    let (gate, log) = (fake.gate(), fake.log());
    let engine = fake.start(with_pages(10));
    let submit = |seed| engine.submit(text(seed, 5), plain(300)).unwrap();
    let first = submit(0);
    gate.hold();
    let requests = [first, submit(1), submit(2), submit(3)];
    drop(gate);
    for request in requests {
        assert_eq!(request.result().unwrap().tokens.len(), 300);
    }
    assert_eq!(log.lock().unwrap().steps[1].len(), 4);
    assert!((1..20).contains(&usage(&engine).preemptions));
}

#[test]
fn a_prefix_that_arrives_many_times_at_once_is_computed_once() {
    let mut fake = Fake::new(GLOBAL);
    let gate = fake.gate();
    let engine = fake.start(Settings::default());
    let submit = |seed| engine.submit([text(9, 640), text(seed, 10)].concat(), plain(2)).unwrap();
    let requests: Vec<_> = (0..5).map(submit).collect();
    drop(gate);
    for request in &requests[1..] {
        request.result().unwrap();
        assert_eq!(request.stats().unwrap().cached_tokens, 640);
    }
}

#[test]
fn an_unread_reply_holds_up_no_one() {
    let engine = Fake::new(GLOBAL).start(with_pages(32));
    let unread = engine.submit(text(0, 5), plain(1000)).unwrap();
    // It needs the whole cache, so it starts only when the other has ended.
    engine.submit(text(1, 1000), plain(1)).unwrap().result().unwrap();
    let update = unread.wait(Duration::ZERO).unwrap().unwrap();
    assert_eq!((update.tokens.len(), update.finish), (1000, Some(Finish::Length)));
}
