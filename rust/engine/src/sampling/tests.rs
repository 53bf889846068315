use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::*;
use crate::backend::{Costs, Rescorer, Sketch};

/// Chooses the token after `history`, whose first `prompt_len` tokens are the prompt and whose
/// last two are a draft.
fn choose(
    params: &Params,
    logits: &[f32],
    history: &[u32],
    prompt_len: usize,
    noise: Noise,
) -> Result<Choice, Error> {
    let mut penalties = Penalties::new(params, &history[..prompt_len]);
    for &token in &history[prompt_len..history.len().saturating_sub(2).max(prompt_len)] {
        penalties.push(params, token);
    }
    let sampler = Sampler {
        params,
        noise,
        adjustments: penalties.adjustments(params, history),
        mask: None,
        report: 0,
    };
    let scores = Scores { logits: &mut logits.to_vec() };
    sampler.choose(Isa::from_env().unwrap(), scores)
}

/// The textbook way: adjust every logit, sort them all, cut the list. Gives the tokens that may
/// be drawn, with their probabilities.
fn distribution(
    params: &Params,
    logits: &[f32],
    history: &[u32],
    prompt_len: usize,
) -> Vec<(u32, f64)> {
    let adjust = |token: u32, mut logit: f32| {
        let count = |tokens: &[u32]| tokens.iter().filter(|&&other| other == token).count();
        let repeats = match params.repetition_window {
            Some(window) => count(&history[history.len().saturating_sub(window)..]),
            None => count(history).min(1),
        };
        for _ in 0..repeats {
            let penalty = params.repetition_penalty;
            logit = if logit > 0.0 { logit / penalty } else { logit * penalty };
        }
        let said = count(&history[prompt_len..]) as f32;
        logit -= params.presence_penalty * said.min(1.0) + params.frequency_penalty * said;
        logit + params.logit_bias.get(&token).unwrap_or(&0.0)
    };
    let mut list: Vec<_> =
        (0..).zip(logits).map(|(token, &x)| (token, f64::from(adjust(token, x)))).collect();
    list.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
    if params.is_greedy() {
        return vec![(list[0].0, 1.0)];
    }
    if params.top_k > 0 {
        list.truncate(params.top_k);
    }
    let top = list[0].1;
    list.iter_mut().for_each(|(_, x)| *x = ((*x - top) / f64::from(params.temperature)).exp());
    let sum = |list: &[(u32, f64)]| list.iter().map(|(_, mass)| mass).sum::<f64>();
    let (nucleus, mut before) = (f64::from(params.top_p) * sum(&list), 0.0);
    list.retain(|&(_, mass)| {
        let inside = params.top_p == 1.0 || before < nucleus;
        before += mass;
        inside && mass >= f64::from(params.min_p)
    });
    let total = sum(&list);
    list.into_iter().map(|(token, mass)| (token, mass / total)).collect()
}

prop_compose! {
    fn any_params()(
        temperature in prop_oneof![Just(0.0f32), 0.1f32..2.0],
        top_k in prop_oneof![Just(0usize), 1usize..400],
        top_p in prop_oneof![Just(1.0f32), 0.05f32..1.0],
        min_p in prop_oneof![Just(0.0f32), 0.0f32..0.5],
        repetition_penalty in prop_oneof![Just(1.0f32), 0.5f32..2.0],
        repetition_window in proptest::option::of(1usize..20),
        presence_penalty in prop_oneof![Just(0.0f32), -2.0f32..2.0],
        frequency_penalty in prop_oneof![Just(0.0f32), -2.0f32..2.0],
        logit_bias in proptest::collection::btree_map(0u32..20, prop_oneof![Just(f32::NEG_INFINITY), -5.0f32..5.0], 0..4),
    ) -> Params {
        Params {
            temperature, top_k, top_p, min_p, repetition_penalty, repetition_window,
            presence_penalty, frequency_penalty, logit_bias, ..Params::default()
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_choice_is_that_of_the_textbook_sampler(
        params in any_params(),
        // Coarse values, so that ties are common.
        logits in proptest::collection::vec((-16i8..16).prop_map(|x| f32::from(x) / 4.0), 20..300),
        history in proptest::collection::vec(0u32..20, 5..30),
        seed: u64,
    ) {
        let noise = Noise::new(seed, history.len());
        let score = |&(token, p): &(u32, f64)| p.ln() + noise.gumbel(token);
        let allowed = distribution(&params, &logits, &history, 5);
        let expected = allowed.iter().max_by(|a, b| score(a).total_cmp(&score(b))).unwrap().0;
        prop_assert_eq!(choose(&params, &logits, &history, 5, noise).unwrap().token, expected);
    }
}

/// A row of logits behind bounds that are true but loose.
struct Loose(Vec<f32>);

impl Loose {
    fn bound(&self, token: u32, reach: f32) -> f32 {
        self.0[token as usize] + reach * (mix(token.into()) % 5) as f32 / 4.0
    }
}

impl Rescorer for Loose {
    fn refine(&self, _: usize, candidates: &mut [Candidate]) {
        candidates.iter_mut().for_each(|it| it.logit = self.bound(it.token, 1.0));
    }

    fn rescore(&self, _: usize, candidates: &mut [Candidate], _: usize) {
        candidates.iter_mut().for_each(|it| it.logit = self.0[it.token as usize]);
    }
}

#[test]
fn bounds_lead_to_the_exact_heads_choice() {
    let config = ProptestConfig {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let history = proptest::collection::vec(0u32..20, 5..30);
    let row = (20usize..9000, 0.25f32..6.0, prop_oneof![Just(1u64), 2u64..200], 0usize..3);
    let (isa, undecided) = (Isa::from_env().unwrap(), std::cell::Cell::new(0));
    let cases = (any_params(), row, history, any::<u64>());
    let outcome = TestRunner::new(config).run(
        &cases,
        |(params, (vocab, spread, one_in, report), history, seed)| {
            // A long tail, in coarse values so that ties are common.
            let logit =
                |token| (Noise::new(seed, 0).gumbel(token) as f32 * spread * 4.0).round() / 4.0;
            let mut loose = Loose((0..vocab as u32).map(logit).collect());
            let mut mask = Mask::alloc(vocab);
            let allowed = (0..vocab as u32)
                .filter(|&token| mix(seed ^ u64::from(token)).is_multiple_of(one_in));
            allowed.for_each(|token| mask.allow_token(token));
            let sampler = Sampler {
                params: &params,
                noise: Noise::new(seed, history.len()),
                adjustments: Penalties::new(&params, &history[..5]).adjustments(&params, &history),
                mask: (one_in > 1).then_some(&mask),
                report,
            };
            let expected = sampler.choose(isa, Scores { logits: &mut loose.0 });

            let sketch =
                Sketch { costs: Costs { scan: 0.0, refine: 0.0, rescore: 0.0 }, shortlist: None };
            let scanned =
                Scanned { isa, sketch, rescorer: &loose, row: 0, workers: Workers::One(0) };
            let mut bounds: Vec<f32> =
                (0..vocab as u32).map(|token| loose.bound(token, 9.0)).collect();
            match (sampler.choose_from_bounds(scanned, &mut bounds, &mut Work::default()), expected)
            {
                (Some(found), Ok(expected)) => {
                    prop_assert_eq!(
                        (found.token, found.reported),
                        (expected.token, expected.reported)
                    );
                    prop_assert_eq!(found.leaders[0], expected.leaders[0]);
                }
                (None, Ok(_)) => {
                    prop_assert!(params.top_p < 1.0, "only a close call may go undecided");
                    undecided.update(|n| n + 1);
                }
                (found, Err(_)) => prop_assert!(found.is_none()),
            }
            Ok(())
        },
    );
    outcome.unwrap();
    assert!(undecided.get() < 30, "{} calls were too close", undecided.get());
}

/// Pearson's test, over seeds at one position and over positions with one seed.
#[test]
fn sampled_tokens_follow_the_softmax() {
    const DRAWS: usize = 30_000;
    let logits: Vec<f32> = (0..24).map(|token| (token as f32 * 1.7).sin() * 1.5).collect();
    let cuts = [(1.0, 0, 1.0, 0.0), (0.7, 10, 1.0, 0.0), (1.5, 0, 0.8, 0.0), (0.9, 20, 0.95, 0.2)];
    let noises: [fn(usize) -> Noise; 2] = [|i| Noise::new(i as u64, 9), |i| Noise::new(0, i)];
    for (temperature, top_k, top_p, min_p) in cuts {
        let params = Params { temperature, top_k, top_p, min_p, ..Params::default() };
        let expected = distribution(&params, &logits, &[], 0);
        for noise in noises {
            let mut counts = vec![0.0; logits.len()];
            for draw in 0..DRAWS {
                counts[choose(&params, &logits, &[], 0, noise(draw)).unwrap().token as usize] +=
                    1.0;
            }
            let cells =
                expected.iter().map(|&(token, p)| (counts[token as usize], p * DRAWS as f64));
            assert_eq!(cells.clone().map(|(seen, _)| seen).sum::<f64>(), DRAWS as f64);
            let chi_squared: f64 = cells.map(|(seen, due)| (seen - due).powi(2) / due).sum();
            // Wilson and Hilferty's quantile for a false alarm in 10,000.
            let freedom = (expected.len() - 1) as f64;
            let spread = 2.0 / (9.0 * freedom);
            let limit = freedom * (1.0 - spread + 3.72 * spread.sqrt()).powi(3);
            assert!(chi_squared < limit, "{chi_squared} > {limit} with {params:?}");
        }
    }
}

#[test]
fn a_broken_logit_is_an_error_wherever_it_is() {
    for broken in [f32::NAN, f32::INFINITY] {
        for (temperature, top_k) in [(0.0, 0), (1.0, 40), (1.0, 0)] {
            for place in [0, 7, 500, 999] {
                let mut logits: Vec<f32> = (0..1000).map(|token| -token as f32).collect();
                logits[place] = broken;
                let logit_bias = [(7, f32::NEG_INFINITY)].into();
                let params = Params { temperature, top_k, logit_bias, ..Params::default() };
                let choice = choose(&params, &logits, &[], 0, Noise::new(0, 0));
                assert_eq!(choice.err(), Some(Error::NotFinite));
            }
        }
    }
}

#[test]
fn extreme_parameters_still_give_the_top_token() {
    let base = Params { top_k: 0, ..Params::default() };
    for params in [
        Params { temperature: 1e-44, top_p: 0.5, ..base.clone() },
        Params { temperature: 1e38, top_p: 1e-44, ..base.clone() },
        Params { min_p: 1.0, ..base.clone() },
        Params { repetition_penalty: 1e-44, frequency_penalty: -3e38, ..base.clone() },
    ] {
        let choice = choose(&params, &[1.0, 3.0, -2.0], &[1, 1], 0, Noise::new(3, 0));
        assert_eq!(choice.unwrap().token, 1, "{params:?}");
    }
}

#[test]
fn banning_every_token_is_an_error() {
    let logit_bias = [(0, f32::NEG_INFINITY), (1, f32::NEG_INFINITY)].into();
    let params = Params { logit_bias, ..Params::default() };
    let choice = choose(&params, &[1.0, 2.0], &[], 0, Noise::new(0, 0));
    assert_eq!(choice.err(), Some(Error::NoTokenLeft));
}

#[test]
fn log_probabilities_are_the_models_own() {
    let logit_bias = [(2, 50.0)].into();
    let params = Params { logprobs: Some(2), logit_bias, ..Params::default() };
    let logits = [0.3f32, 0.6, 0.1].map(|p| p.ln() + 4.0);
    let choice = choose(&params, &logits, &[], 0, Noise::new(0, 0)).unwrap();
    let Logprobs { chosen, best } = choice.logprobs.unwrap();
    assert_eq!((choice.token, best[0].0, best[1].0), (2, 1, 0));
    for (found, p) in [(chosen, 0.1), (best[0].1, 0.6), (best[1].1, 0.3)] {
        assert!((found.exp() - p).abs() < 1e-5);
    }
}
