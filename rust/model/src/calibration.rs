//! Typical hidden states, from text that the model samples itself.

use citric_checkpoint::Progress;
use citric_pool::Team;
use fastrand::Rng;

use crate::head::ExactHead;
use crate::load::report;
use crate::profile::Profile;
use crate::transformer::Transformer;
use crate::{Error, Options, PAGE_TOKENS, Span};

const SEQUENCES: usize = 32;
const SAMPLED_TOKENS: usize = 32;
const LONGEST_PROMPT: usize = 64;
const SEED: u64 = 0x006c_656d_6f6e;

/// The final hidden state at each sampled position, by sequence.
pub fn hidden_states(
    transformer: &mut Transformer,
    head: &mut ExactHead,
    options: &Options,
    team: &Team,
    progress: &Progress,
) -> Result<Vec<Vec<Vec<f32>>>, Error> {
    let (vocab, bos) = (transformer.config.vocab_size, transformer.config.bos_token);
    let rng = &mut Rng::with_seed(SEED);
    let is_usable = |prompt: &Vec<u32>| {
        !prompt.is_empty() && prompt.iter().all(|&token| (token as usize) < vocab)
    };
    let prompts: Vec<_> = (options.seed_prompts)().into_iter().filter(is_usable).collect();
    let mut pending: Vec<Vec<u32>> = match prompts.is_empty() {
        true => {
            let bos = bos.filter(|&bos| (bos as usize) < vocab);
            (0..SEQUENCES)
                .map(|_| bos.into_iter().chain([rng.u32(..vocab as u32)]).collect())
                .collect()
        }
        false => {
            let tail =
                |prompt: &Vec<u32>| prompt[prompt.len().saturating_sub(LONGEST_PROMPT)..].to_vec();
            prompts.iter().cycle().take(SEQUENCES).map(tail).collect()
        }
    };

    let cache = &mut transformer.cache;
    let mut pages = vec![vec![Vec::new(); cache.groups().len()]; SEQUENCES];
    for (prompt, groups) in pending.iter().zip(&mut pages) {
        for (group, pages) in groups.iter_mut().enumerate() {
            for _ in 0..(prompt.len() + SAMPLED_TOKENS).div_ceil(PAGE_TOKENS) {
                pages.push(Some(cache.allocate(group)?));
            }
        }
    }

    let (mut positions, mut states) = ([0; SEQUENCES], vec![Vec::new(); SEQUENCES]);
    let outputs: Vec<usize> = (0..SEQUENCES).collect();
    for step in 0..SAMPLED_TOKENS {
        report(progress, "Calibrating", step, SAMPLED_TOKENS)?;
        let span = |i: usize| Span {
            tokens: &pending[i],
            position: positions[i],
            pages: &pages[i],
            outputs: 1,
        };
        transformer.forward(
            team,
            &(0..SEQUENCES).map(span).collect::<Vec<_>>(),
            &mut Profile::default(),
        );
        let logits = &*head.logits(team, transformer.outputs(), &outputs)?;
        let draws: Vec<f32> = outputs.iter().map(|_| rng.f32()).collect();
        let tokens = team.map(SEQUENCES, |i| {
            let logits = &logits[i * vocab..][..vocab];
            sample(logits, options.isa.log_sum_exp(logits), draws[i])
        });
        for (i, token) in tokens.into_iter().enumerate() {
            states[i].push(transformer.outputs()[i].to_vec());
            positions[i] += pending[i].len();
            pending[i] = vec![token];
        }
    }
    report(progress, "Calibrating", SAMPLED_TOKENS, SAMPLED_TOKENS)?;
    transformer.cache.clear();
    Ok(states)
}

/// The token at which the cumulative probability passes `draw`.
fn sample(logits: &[f32], log_total: f32, mut draw: f32) -> u32 {
    let passes = |&logit: &f32| {
        draw -= (logit - log_total).exp();
        draw < 0.0
    };
    logits.iter().position(passes).unwrap_or(0) as u32
}
