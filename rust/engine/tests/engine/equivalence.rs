//! A request's answer depends on its prompt, parameters and seed alone.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use citric_engine::backend::MAX_PENDING;
use citric_engine::{Params, Settings, Speculate};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::fake::{Fake, PAGE_BYTES, text};
use crate::usage;

/// Pages for the longest request below, in one group.
const PAGES: usize = 7;

prop_compose! {
    /// Prompts share prefixes of any length, and some are the same.
    fn any_prompt()(stem in 0u64..2, shared in 0usize..110, twig in 2u64..5, own in 1usize..40) -> Vec<u32> {
        [text(stem, shared), text(twig, own)].concat()
    }
}

prop_compose! {
    fn any_params()(
        max_tokens in 1usize..70,
        temperature in prop_oneof![Just(0.0f32), 0.2f32..1.2],
        top_k in prop_oneof![Just(0usize), 1usize..9],
        top_p in prop_oneof![Just(1.0f32), Just(0.8)],
        (repetition_penalty, repetition_window, frequency_penalty) in prop_oneof![
            3 => Just((1.0f32, None, 0.0f32)),
            1 => Just((1.2, None, 0.05)),
            1 => Just((1.1, Some(16usize), 0.0)),
        ],
        logit_bias in proptest::collection::btree_map(0u32..90, -3.0f32..3.0, 0..3),
        stop_tokens in proptest::collection::vec(0u32..24, 0..2),
        logprobs in proptest::option::weighted(0.2, 0usize..3),
        speculate in prop_oneof![Just(Speculate::Auto), (0usize..6).prop_map(Speculate::Fixed), Just(Speculate::Fixed(31))],
        prefix_cache in proptest::bool::weighted(0.9),
        seed in 0u64..3,
    ) -> Params {
        Params {
            max_tokens, temperature, top_k, top_p, repetition_penalty, repetition_window,
            frequency_penalty, logit_bias, stop_tokens, logprobs, speculate, prefix_cache,
            seed: Some(seed), first_logits: 2, ..Params::default()
        }
    }
}

#[test]
fn batch_mates_chunks_threads_caches_and_drafts_change_nothing() {
    check_equivalence(0);
}

#[test]
fn nor_do_they_with_a_recurrent_state() {
    let rollbacks = check_equivalence(3);
    assert_eq!(rollbacks, (0..MAX_PENDING - 1).collect(), "drafts are rejected at every place");
}

/// For a model whose state is as large as `state_pages`. Returns its [`Log::rollbacks`].
///
/// [`Log::rollbacks`]: crate::fake::Log::rollbacks
fn check_equivalence(state_pages: usize) -> BTreeSet<usize> {
    let windows = prop_oneof![
        Just(vec![None]),
        Just(vec![Some(8), None]),
        Just(vec![Some(33)]),
        Just(vec![None, Some(32), Some(70)]),
    ];
    let waves = proptest::collection::vec(
        proptest::collection::vec((any_prompt(), any_params()), 1..7),
        1..3,
    );
    let engines = (
        windows,
        any::<bool>(),
        1usize..4,
        prop_oneof![1usize..70, Just(256)],
        prop_oneof![PAGES..2 * PAGES, Just(1000)],
    );
    let config = ProptestConfig {
        cases: 150,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    };

    let [cached, accepted, rejected, preempted, fell_back] = [const { Cell::new(0) }; 5];
    let rollbacks = RefCell::new(BTreeSet::new());
    let outcome = TestRunner::new(config).run(&(engines, waves), |(engine, waves)| {
        let (windows, has_sketch, threads, step_tokens, pages) = engine;
        let pages = pages * windows.len() + state_pages;
        let [reference, mut fake] = [(); 2].map(|()| Fake::new(&windows).with_state(state_pages));
        let reference = reference.start(Settings { prefix_cache: false, ..Settings::default() });
        fake.has_sketch = has_sketch;
        let log = fake.log();
        let engine = fake.start(Settings {
            threads: Some(threads),
            kv_budget: Some(pages * PAGE_BYTES),
            prefix_cache: true,
            step_tokens,
        });

        for wave in waves {
            let submit = |(prompt, params): &(Vec<u32>, Params)| {
                engine.submit(prompt.clone(), params.clone())
            };
            let requests: Vec<_> = wave.iter().map(submit).collect::<Result<_, _>>().unwrap();
            for (request, (prompt, params)) in requests.into_iter().zip(wave) {
                let params = Params { speculate: Speculate::Fixed(0), ..params };
                let alone = reference.submit(prompt, params).unwrap().result().unwrap();
                let together = request.result().unwrap();
                prop_assert_eq!(together.tokens, alone.tokens);
                prop_assert_eq!(together.finish, alone.finish);
                prop_assert_eq!(together.logprobs, alone.logprobs);
                prop_assert_eq!(together.first_logits, alone.first_logits);

                let stats = request.stats().unwrap();
                fell_back.update(|n| n + stats.sketch.fallback_positions);
                cached.update(|n| n + stats.cached_tokens);
                accepted.update(|n| n + stats.accepted_tokens);
                rejected.update(|n| n + stats.drafted_tokens - stats.accepted_tokens);
            }
        }
        preempted.update(|n| n + usage(&engine).preemptions as usize);
        engine.clear_cache().unwrap().get().unwrap();
        let log = log.lock().unwrap();
        prop_assert_eq!(log.pages, 0);
        prop_assert!(log.peak_pages <= pages);
        rollbacks.borrow_mut().extend(&log.rollbacks);
        Ok(())
    });
    outcome.unwrap();
    // The cases did reach the paths that they are meant to.
    for count in [cached, accepted, rejected, preempted, fell_back] {
        assert!(count.get() > 0);
    }
    rollbacks.take()
}
