//! Logits, scores and the comparison of the heads.

use citric_engine::{Params, Settings};

use crate::fake::{Fake, VOCAB, text};
use crate::{GLOBAL, MIXED, plain, usage, with_pages};

#[test]
fn logits_scores_and_log_probabilities_agree() {
    let engine = Fake::new(MIXED).start(Settings { step_tokens: 45, ..Settings::default() });
    let params = Params { logprobs: Some(1), ..plain(60) };
    let reply = engine.submit(text(0, 40), params).unwrap().result().unwrap();
    let tokens = [text(0, 40), reply.tokens].concat();

    let (logits, score) =
        (engine.logits(tokens.clone()).unwrap(), engine.score(tokens.clone()).unwrap());
    let (logits, score) = (logits.get().unwrap(), score.get().unwrap());
    assert_eq!((logits.len(), score.len()), (100 * VOCAB, 99));
    for ((row, &next), found) in logits.chunks(VOCAB).zip(&tokens[1..]).zip(&score) {
        let total: f32 = row.iter().map(|logit| logit.exp()).sum();
        assert!((row[next as usize] - total.ln() - found).abs() < 1e-4);
    }
    assert_eq!(score[39..], Vec::from_iter(reply.logprobs.iter().map(|logprobs| logprobs.chosen)));
    assert!(engine.score(vec![1]).unwrap().get().unwrap().is_empty());
}

#[test]
fn endings_share_their_context_and_score_as_they_would_alone() {
    let engine = Fake::new(MIXED).start(Settings { step_tokens: 1, ..Settings::default() });
    // The first ending runs far past the window that the second needs again.
    let (context, endings) = (text(0, 70), [text(1, 200), vec![], text(2, 1), text(3, 40)]);
    let found = engine.score_endings(context.clone(), &endings, 1).unwrap().get().unwrap();
    assert_eq!(usage(&engine).steps, 69 + 200 + 1 + 40);

    let alone = |ending: &Vec<u32>| {
        engine.score([&context[..], ending].concat()).unwrap().get().unwrap().split_off(69)
    };
    let expected: Vec<f32> = endings.iter().flat_map(alone).collect();
    assert_eq!(Vec::from_iter(found.iter().map(|logprobs| logprobs.chosen)), expected);
    assert!(found.iter().all(|logprobs| logprobs.best[0].1 >= logprobs.chosen));
}

#[test]
fn a_preempted_evaluation_reads_each_position_once() {
    let expected = Fake::new(GLOBAL).start(Settings::default()).score(text(1, 250)).unwrap().get();
    let mut fake = Fake::new(GLOBAL);
    let gate = fake.gate();
    let engine = fake.start(Settings { step_tokens: 3, ..with_pages(10) });
    let _older = engine.submit(text(0, 3), plain(300)).unwrap();
    gate.hold();
    let score = engine.score(text(1, 250)).unwrap();
    drop(gate);
    assert_eq!(score.get(), expected);
    assert_eq!(usage(&engine).preemptions, 1);
}

#[test]
fn an_abandoned_evaluation_stops() {
    let mut fake = Fake::new(GLOBAL);
    let gate = fake.gate();
    let engine = fake.start(Settings::default());
    let pending = engine.score(text(0, 1000)).unwrap();
    gate.hold();
    drop((pending, gate));
    let usage = usage(&engine);
    assert_eq!((usage.steps, usage.kv_bytes), (1, 0));
}
