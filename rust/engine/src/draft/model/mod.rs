//! Drafts from a smaller model or a draft head, together with [lookup](super::lookup).
//!
//! Each token comes from lookup if that is as sure as the model tends to be, and otherwise from the
//! model if a run of it is expected to repay its time. So a model that does not help falls idle.

mod head_runner;
mod model_runner;
mod runner;
mod trust;

use std::collections::HashMap;
use std::time::Instant;

use citric_pool::Team;
pub(crate) use head_runner::HeadRunner;
pub(crate) use model_runner::ModelRunner;
pub(crate) use runner::DRAFT_SHORTLIST;
use runner::Runner;
use trust::{Evidence, Trust};

use super::drafter::{Advance, Drafter, Guess, Stream, Verified, Wanted};
use super::lookup::LookupDrafter;
use crate::Speculate;
use crate::backend::Backend;
use crate::sampling::{Choice, Noise};

/// The weight of the latest measurement in a running mean.
const SMOOTHING: f32 = 0.05;

/// A run of the model costs about as much as this many rows of a prompt.
const ROWS_PER_RUN: f32 = 4.0;

/// To read a prompt, the model may take this share of the time that the reply is expected to. A
/// reply is not expected to be longer than this.
const CATCH_UP_SHARE: f32 = 0.25;
const EXPECTED_REPLY: usize = 256;

pub(crate) struct ModelDrafter {
    runner: Box<dyn Runner>,
    lookup: LookupDrafter,
    /// The target's, which no drafted token may pass.
    vocab_size: usize,
    /// For greedy requests, and for sampled ones.
    trust: [Trust; 2],
    /// By ticket, the model's choices in this step, each with its place in the draft.
    pending: HashMap<u64, Vec<(usize, u32, Evidence)>>,
    /// The time of a run of the model, in steps without drafts.
    run_cost: f32,
    /// The tokens that a stream is expected to get in that unit of time.
    speed_up: f32,
}

/// One stream's draft, while it grows.
struct Draft {
    chances: Vec<f32>,
    is_open: bool,
    /// Whether the model may still add to it.
    uses_model: bool,
}

fn kind(stream: Stream) -> usize {
    usize::from(stream.temperature > 0.0)
}

fn is_automatic(wanted: &Wanted) -> bool {
    wanted.params.speculate == Speculate::Auto
}

impl ModelDrafter {
    /// `run_cost` is a first estimate.
    pub fn new(runner: impl Runner + 'static, vocab_size: usize, run_cost: f32) -> Self {
        let runner = Box::new(runner);
        let (lookup, trust, pending) = Default::default();
        Self { runner, lookup, vocab_size, trust, pending, run_cost, speed_up: 1.0 }
    }

    /// Also gives the tokens that the model has yet to read.
    fn open(&mut self, wanted: &Wanted) -> (Draft, usize) {
        self.pending.remove(&wanted.stream.ticket);
        let behind = self.runner.align(wanted);
        let affordable = CATCH_UP_SHARE * wanted.remaining.min(EXPECTED_REPLY) as f32;
        let uses_model =
            !is_automatic(wanted) || behind as f32 / ROWS_PER_RUN * self.run_cost <= affordable;
        (Draft { chances: Vec::new(), is_open: true, uses_model }, behind)
    }

    /// The tokens that a run of the model would add to a stream, less those that their row costs.
    fn gain(&self, wanted: &Wanted, draft: &Draft) -> f32 {
        if !(draft.is_open && draft.uses_model) || draft.chances.len() > self.runner.longest_draft()
        {
            return 0.0;
        }
        let chance = draft.chances.last().unwrap_or(&1.0) * self.trust[kind(wanted.stream)].mean;
        if is_automatic(wanted) {
            (chance - self.speed_up * wanted.min_chance).max(0.0)
        } else {
            f32::INFINITY
        }
    }

    /// Adds the model's choice to a draft, or lookup's if that is likelier.
    fn take(&mut self, wanted: &mut Wanted, draft: &mut Draft, choice: &Choice) {
        let (stream, looked_up) = (wanted.stream, self.lookup.guess(wanted));
        let noise = Noise::new(stream.seed, wanted.tokens.len());
        let evidence =
            Evidence::new(choice, stream.temperature, noise, looked_up.map(|it| it.token));
        self.pending.entry(stream.ticket).or_default().push((
            draft.chances.len(),
            choice.token,
            evidence,
        ));
        let own = Guess { token: choice.token, chance: self.trust[kind(stream)].chance(evidence) };
        let guess = looked_up.filter(|other| other.chance > own.chance).unwrap_or(own);
        draft.is_open = wanted.extend(&mut draft.chances, guess);
    }
}

impl Drafter for ModelDrafter {
    fn propose(
        &mut self,
        target: &mut dyn Backend,
        team: &Team,
        wanted: &mut [Wanted],
        step_seconds: Option<f32>,
    ) -> Vec<Vec<f32>> {
        let (mut drafts, behind): (Vec<_>, Vec<_>) = wanted.iter().map(|it| self.open(it)).unzip();
        let (streams, mut runs) = (wanted.len() as f32, 0);
        loop {
            for (wanted, draft) in wanted.iter_mut().zip(&mut drafts).filter(|(_, it)| it.is_open) {
                let least = self.trust[kind(wanted.stream)].mean;
                draft.is_open = self.lookup.extend(wanted, &mut draft.chances, least);
            }
            let gains =
                Vec::from_iter(wanted.iter().zip(&drafts).map(|(it, draft)| self.gain(it, draft)));
            if gains.iter().sum::<f32>() <= self.run_cost * self.speed_up * streams {
                break;
            }

            let chosen = Vec::from_iter((0..gains.len()).filter(|&index| gains[index] > 0.0));
            let began = Instant::now();
            let choices = self.runner.run(
                target,
                team,
                &Vec::from_iter(chosen.iter().map(|&it| &wanted[it])),
            );
            let reads_prompts =
                runs == 0 && chosen.iter().any(|&it| behind[it] as f32 > ROWS_PER_RUN);
            if let Some(step) =
                step_seconds.filter(|_| !reads_prompts && choices.iter().any(Option::is_some))
            {
                // Beyond twice the estimate, it is a hiccup of the machine.
                let cost = (began.elapsed().as_secs_f32() / step).min(2.0 * self.run_cost);
                self.run_cost += SMOOTHING * (cost - self.run_cost);
            }
            runs += 1;
            for (index, choice) in chosen.into_iter().zip(choices) {
                match choice.filter(|choice| (choice.token as usize) < self.vocab_size) {
                    Some(choice) => self.take(&mut wanted[index], &mut drafts[index], &choice),
                    None => drafts[index].uses_model = false,
                }
            }
        }

        let (mut tokens, mut time) = (streams, streams * (1.0 + runs as f32 * self.run_cost));
        for (wanted, draft) in wanted.iter_mut().zip(&mut drafts) {
            if draft.is_open {
                self.lookup.extend(wanted, &mut draft.chances, 0.0);
            }
            if runs == 0 {
                self.trust[kind(wanted.stream)].rest();
            }
            tokens += draft.chances.iter().sum::<f32>();
            time += draft.chances.len() as f32 * wanted.min_chance;
        }
        if !wanted.is_empty() {
            self.speed_up += SMOOTHING * ((tokens / time).max(1.0) - self.speed_up);
        }
        drafts.into_iter().map(|draft| draft.chances).collect()
    }

    fn learn(&mut self, stream: Stream, step: Verified) {
        // The row after the last accepted token also judges a choice that got no row of its own.
        for (place, token, evidence) in self.pending.remove(&stream.ticket).unwrap_or_default() {
            if let Some(Some(truth)) = step.choices.get(place).filter(|_| place <= step.accepted) {
                self.trust[kind(stream)].learn(evidence, truth.token == token);
            }
        }
        self.lookup.learn(stream, step);
    }

    fn follow(&mut self, target: &mut dyn Backend, team: &Team, advances: &[Advance]) {
        self.runner.follow(target, team, advances);
    }

    fn forget(&mut self, ticket: u64) {
        self.pending.remove(&ticket);
        self.runner.forget(ticket);
        self.lookup.forget(ticket);
    }
}
