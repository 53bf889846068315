//! Logits, scores and the comparison of the heads.

use citric_engine::{Logprobs, Params, Pending, Settings};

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
    assert_eq!(usage(&engine).steps, 70 + 199 + 39);

    let alone = |ending: &Vec<u32>| {
        engine.score([&context[..], ending].concat()).unwrap().get().unwrap().split_off(69)
    };
    let expected: Vec<f32> = endings.iter().flat_map(alone).collect();
    assert_eq!(Vec::from_iter(found.iter().map(|logprobs| logprobs.chosen)), expected);
    assert!(found.iter().all(|logprobs| logprobs.best[0].1 >= logprobs.chosen));
}

/// Each ending's scores after `context`, one text at a time.
fn scored_alone(context: &[u32], endings: &[Vec<u32>]) -> Vec<f32> {
    let engine = Fake::new(MIXED).start(Settings::default());
    let alone = |ending: &Vec<u32>| {
        let all = engine.score([context, ending].concat()).unwrap().get().unwrap();
        all[context.len() - 1..].to_vec()
    };
    endings.iter().flat_map(alone).collect()
}

fn chosen(pending: Pending<Vec<Logprobs>>) -> Vec<f32> {
    pending.get().unwrap().iter().map(|logprobs| logprobs.chosen).collect()
}

#[test]
fn short_endings_run_in_one_step_after_a_cached_context() {
    let endings = [text(1, 2), text(2, 1), text(3, 40), text(4, 3), text(5, 2)];
    for len in [95, 96, 97, 600] {
        let fake = Fake::new(MIXED);
        let log = fake.log();
        let engine = fake.start(Settings::default());
        for _ in 0..2 {
            log.lock().unwrap().steps.clear();
            let found = engine.score_endings(text(0, len), &endings, 0).unwrap();
            assert_eq!(chosen(found), scored_alone(&text(0, len), &endings));
        }
        let cached = (len - 1) / 32 * 32;
        let spans = [(cached, len - cached + 1), (len, 39), (len, 2), (len, 1)];
        assert_eq!(log.lock().unwrap().steps, [spans]);
    }
}

#[test]
fn endings_score_alike_whatever_the_steps_and_the_memory() {
    let endings = Vec::from_iter((1..20).map(|seed| text(seed, seed as usize % 7 * 3)));
    let contexts = [1, 31, 32, 33, 64, 100, 100].map(|len| text(0, len));
    let expected = contexts.each_ref().map(|context| scored_alone(context, &endings));
    for (step_tokens, pages) in [(5, 100), (20, 12), (33, 9), (256, 8), (256, 14), (256, 100)] {
        let engine = Fake::new(MIXED).start(Settings { step_tokens, ..with_pages(pages) });
        let found = contexts.clone().map(|it| engine.score_endings(it, &endings, 0).unwrap());
        assert_eq!(found.map(chosen), expected);
        let usage = usage(&engine);
        assert_eq!(usage.kv_bytes, usage.kv_cached_bytes);
    }
}

#[test]
fn an_embedding_weighs_the_last_states_and_needs_no_head() {
    let fake = Fake::new(MIXED);
    let log = fake.log();
    let engine = fake.start(Settings { step_tokens: 7, ..Settings::default() });
    let embed = |len, weights: &[f64]| engine.embed(text(0, len), weights.into())?.get();
    let [before, last] = [69, 70].map(|len| embed(len, &[1.0]).unwrap());
    assert_eq!(last[0], text(0, 70)[69] as f32);
    assert_eq!(embed(70, &[2.0, 3.0]).unwrap(), [0, 1].map(|i| 2.0 * before[i] + 3.0 * last[i]));
    assert!(embed(1, &[]).is_err() && embed(1, &[1.0, 1.0]).is_err());
    assert_eq!(log.lock().unwrap().exact_rows, 0);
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
