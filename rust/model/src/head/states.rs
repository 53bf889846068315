//! Hidden states to fit a sketch to: from ordinary text, and from all over the vocabulary.
//!
//! A state leans towards the script and the subject of the tokens before it. Runs of random tokens
//! therefore reach the regions that the seed prompts miss, and need no text in any language.

use citric_pack::{Progress, report};
use citric_pool::Team;
use fastrand::Rng;

use crate::linear::{Kernels, Matrix};
use crate::profile::Profile;
use crate::rows::Rows;
use crate::transformer::{Pass, State, Transformer};
use crate::{Error, Info, Options};

/// Multiply-adds to spend: a second or two of a laptop's time.
const BUDGET: u64 = 200_000_000_000;
const FEWEST_STATES: u64 = 96;
const MOST_STATES: u64 = 1024;

/// States from one sequence. Its first token, whose state is unlike any other, comes on top.
const RUN: usize = 8;
const SEQUENCES_PER_STEP: usize = 4;

pub fn sample_states(
    (transformer, kernels, state): (&mut Transformer<Matrix>, &mut Kernels, &mut State),
    info: &Info,
    options: &Options,
    team: &Team,
    progress: &Progress,
) -> Result<Rows, Error> {
    let (config, rng) = (&transformer.config, &mut Rng::with_seed(1));
    let (vocab, hidden) = (config.vocab_size as u32, config.hidden_size);
    let bos = config.bos_token.filter(|&bos| bos < vocab);
    let mut prompts =
        options.usable_seed_prompts(config).into_iter().filter(|prompt| prompt.len() > 1);
    let sequence = |index: usize| match index.is_multiple_of(2).then(|| prompts.next()).flatten() {
        Some(prompt) => [&prompt[..1], &prompt[prompt.len().saturating_sub(RUN).max(1)..]].concat(),
        None => bos
            .into_iter()
            .chain(std::iter::repeat_with(|| rng.u32(..vocab)))
            .take(1 + RUN)
            .collect(),
    };
    let count = (BUDGET / info.matrix_weights.max(1)).clamp(FEWEST_STATES, MOST_STATES) as usize;
    let sequences: Vec<Vec<u32>> = (0..count / RUN).map(sequence).collect();

    let pages = (0..SEQUENCES_PER_STEP).map(|_| state.cache.allocate_for(1 + RUN));
    let pages = pages.collect::<Result<Vec<_>, _>>()?;
    let mut values = Vec::new();
    for (step, batch) in sequences.chunks(SEQUENCES_PER_STEP).enumerate() {
        report(progress, "Calibrating", step * SEQUENCES_PER_STEP, sequences.len())?;
        let spans = batch.iter().zip(&pages);
        let spans = spans.map(|(tokens, pages)| pages.span(tokens, 0, tokens.len() - 1));
        let mut pass = Pass { team, products: &mut *kernels, profile: &Profile::default() };
        let Ok(()) = transformer.forward(&mut pass, state, &Vec::from_iter(spans));
        values.extend_from_slice(state.x.values());
    }
    report(progress, "Calibrating", sequences.len(), sequences.len())?;
    state.cache.clear();

    // A broken token must fail the requests that hold it, and no others.
    values.iter_mut().filter(|x| !x.is_finite()).for_each(|x| *x = 0.0);
    let mut states = Rows::default();
    states.reshape(values.len() / hidden, hidden).values().copy_from_slice(&values);
    Ok(states)
}
