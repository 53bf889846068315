//! Bad requests, broken models and closing.

use std::time::Duration;

use citric_engine::{Engine, Error, Params, Settings, Speculate};

use crate::fake::{CONTEXT, Fake, NAN, PANIC, VOCAB, text};
use crate::{GLOBAL, MIXED, generate, plain, usage};

#[test]
fn a_bad_request_is_refused_by_name() {
    let engine = Fake::new(GLOBAL).start(Settings::default());
    let refusal = |prompt, params| engine.submit(prompt, params).err().unwrap().to_string();
    assert!(refusal(vec![], plain(1)).contains("empty"));
    assert!(refusal(vec![VOCAB as u32], plain(1)).contains("token id 96"));
    assert!(
        refusal(text(0, CONTEXT + 1), plain(1)).contains("1025 tokens, but the context holds 1024")
    );
    for (name, params) in [
        ("temperature", Params { temperature: f32::NAN, ..plain(1) }),
        ("top_p", Params { top_p: 0.0, ..plain(1) }),
        ("min_p", Params { min_p: 1.5, ..plain(1) }),
        ("repetition_penalty", Params { repetition_penalty: 0.0, ..plain(1) }),
        ("presence_penalty", Params { presence_penalty: f32::INFINITY, ..plain(1) }),
        ("frequency_penalty", Params { frequency_penalty: f32::NAN, ..plain(1) }),
        ("logit_bias", Params { logit_bias: [(1, f32::NAN)].into(), ..plain(1) }),
        ("logit_bias", Params { logit_bias: [(96, 1.0)].into(), ..plain(1) }),
        ("stop_tokens", Params { stop_tokens: vec![96], ..plain(1) }),
        ("logprobs", Params { logprobs: Some(97), ..plain(1) }),
        ("speculate", Params { speculate: Speculate::Fixed(32), ..plain(1) }),
    ] {
        assert!(refusal(vec![1], params).starts_with(name), "{name}");
    }
}

#[test]
fn a_nan_fails_only_its_own_request() {
    for has_sketch in [false, true] {
        let mut fake = Fake::new(GLOBAL);
        fake.has_sketch = has_sketch;
        let engine = fake.start(Settings::default());
        let healthy = engine.submit(text(0, 5), plain(200)).unwrap();
        let logit_bias = [(NAN, 1e5)].into();
        let broken = engine.submit(vec![1], Params { logit_bias, ..plain(9) }).unwrap();
        assert_eq!(broken.result().err(), Some(Error::NotFinite));
        assert_eq!(broken.wait(Duration::ZERO).unwrap().unwrap().tokens, [NAN]);
        assert_eq!(broken.wait(Duration::ZERO).err(), Some(Error::NotFinite));
        assert_eq!(engine.logits(vec![1, NAN]).unwrap().get(), Err(Error::NotFinite));
        assert_eq!(engine.score(vec![NAN, 1]).unwrap().get(), Err(Error::NotFinite));
        assert_eq!(healthy.result().unwrap().tokens.len(), 200);
    }
}

#[test]
fn a_panic_fails_the_requests_and_the_engine_goes_on() {
    let mut fake = Fake::new(MIXED);
    let (gate, log) = (fake.gate(), fake.log());
    let engine = fake.start(Settings { threads: Some(2), ..Settings::default() });
    let bystander = engine.submit(text(0, 100), plain(500)).unwrap();
    gate.hold();
    let cursed = engine.submit(vec![PANIC], plain(1)).unwrap();
    drop(gate);
    for request in [cursed, bystander] {
        assert!(matches!(request.result(), Err(Error::Panic(_))));
    }
    assert_eq!((usage(&engine).kv_bytes, log.lock().unwrap().pages), (0, 0));
    assert_eq!(generate(&engine, &text(0, 100), plain(5)).0.len(), 5);
}

#[test]
fn a_panic_while_loading_is_an_error() {
    let engine = Engine::start::<Fake>(&Settings::default(), |_| panic!("a bad load"));
    assert_eq!(engine.err(), Some(Error::Panic("a bad load".into())));
}

#[test]
fn running_out_of_memory_fails_the_request_and_leaks_nothing() {
    let mut fake = Fake::new(MIXED);
    fake.memory_pages = 5;
    let log = fake.log();
    let engine = fake.start(Settings { prefix_cache: false, ..Settings::default() });
    for (prompt, max_tokens) in [(200, 1), (1, 200)] {
        let request = engine.submit(text(0, prompt), plain(max_tokens)).unwrap();
        assert!(matches!(request.result(), Err(Error::Model(_))));
        assert_eq!((usage(&engine).kv_bytes, log.lock().unwrap().pages), (0, 0));
    }
}

#[test]
fn closing_fails_the_unfinished_requests() {
    let mut fake = Fake::new(GLOBAL);
    let gate = fake.gate();
    let engine = fake.start(Settings::default());
    let running = engine.submit(text(0, 5), plain(500)).unwrap();
    gate.hold();
    let queued = engine.score(text(0, 5)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| engine.close());
        while engine.usage().is_ok() {
            std::thread::yield_now();
        }
        drop(gate);
    });
    assert_eq!(running.result().err(), Some(Error::Closed));
    assert_eq!(queued.get(), Err(Error::Closed));
    assert_eq!(engine.submit(vec![1], plain(1)).err(), Some(Error::Closed));
    engine.close();
}
