//! Drafts from the text itself, without running a model.
//!
//! Tokens are put forward by matches of the text's suffix in prompt and output, and by the model's
//! own best tokens at earlier rows. A small linear model weighs the evidence for each and gives its
//! chance of being right.

mod evidence;
mod notes;
mod ranker;
mod recycle;
mod suffix;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use citric_pool::Team;

use crate::backend::Backend;
use notes::{Forecast, Notes};
use ranker::Ranker;
use recycle::Recycler;

use super::drafter::{Drafter, Guess, Stream, Verified, Wanted};
use crate::backend::Candidate;

#[derive(Default)]
pub(crate) struct LookupDrafter {
    guesser: Guesser,
    /// By ticket.
    notes: HashMap<u64, Notes>,
}

fn notes_on(all: &mut HashMap<u64, Notes>, stream: Stream) -> &mut Notes {
    let Stream { ticket, prompt_len, temperature, seed } = stream;
    all.entry(ticket).or_insert_with(|| Notes::new(prompt_len, temperature, seed))
}

impl LookupDrafter {
    /// The likeliest next token of a stream.
    pub(super) fn guess(&mut self, wanted: &Wanted) -> Option<Guess> {
        self.guesser.guess(notes_on(&mut self.notes, wanted.stream), wanted.tokens)
    }

    /// Extends a draft for as long as each guess has at least the chance `least`. Returns whether
    /// more may follow.
    pub(super) fn extend(
        &mut self,
        wanted: &mut Wanted,
        chances: &mut Vec<f32>,
        least: f32,
    ) -> bool {
        while let Some(guess) = self.guess(wanted).filter(|guess| guess.chance >= least) {
            if !wanted.extend(chances, guess) {
                return false;
            }
        }
        true
    }
}

impl Drafter for LookupDrafter {
    fn propose(
        &mut self,
        _: &mut dyn Backend,
        _: &Team,
        wanted: &mut [Wanted],
        _: Option<f32>,
    ) -> Vec<Vec<f32>> {
        let draft = |wanted: &mut Wanted| {
            let mut chances = Vec::new();
            self.extend(wanted, &mut chances, 0.0);
            chances
        };
        wanted.iter_mut().map(draft).collect()
    }

    fn learn(&mut self, stream: Stream, Verified { tokens, choices, accepted }: Verified) {
        let notes = notes_on(&mut self.notes, stream);
        let known = tokens.len() + 1 - choices.len();
        for (row, choice) in choices.into_iter().enumerate() {
            let (history, Some(choice)) = (&tokens[..known + row], choice) else { continue };
            if row <= accepted {
                self.guesser.learn(notes, history, choice.token, &choice.leaders);
            } else {
                self.guesser.salvage(notes, history, &choice.leaders, row == accepted + 1);
            }
        }
    }

    fn forget(&mut self, ticket: u64) {
        self.notes.remove(&ticket);
    }
}

/// What has been learned from all the requests of an engine.
#[derive(Default)]
struct Guesser {
    recycler: Recycler,
    /// For greedy requests, and for sampled ones.
    rankers: [Ranker; 2],
}

impl Guesser {
    /// The likeliest token after `history`.
    fn guess(&self, notes: &Notes, history: &[u32]) -> Option<Guess> {
        let nominees = evidence::gather(&self.recycler, notes, history);
        self.rankers[usize::from(notes.samples())].best(&nominees)
    }

    /// Learns from a row that the reply keeps: `token` was chosen after `history`, where the best
    /// tokens were `leaders`.
    fn learn(&mut self, notes: &mut Notes, history: &[u32], token: u32, leaders: &[Candidate]) {
        notes.index.extend(history);
        // The ranker goes first, or this row's own forecast would give the answer away.
        let nominees = evidence::gather(&self.recycler, notes, history);
        self.rankers[usize::from(notes.samples())].learn(&nominees, token);

        let forecast = forecast(leaders);
        self.recycler.record(history, &forecast);
        for (other, probability) in forecast.into_iter().filter(|&(other, _)| other != token) {
            *notes.passed_over.entry(other).or_default() += probability;
        }
    }

    /// Learns from a row that follows a rejected token; `is_first` if it follows it directly.
    fn salvage(
        &mut self,
        notes: &mut Notes,
        history: &[u32],
        leaders: &[Candidate],
        is_first: bool,
    ) {
        let forecast = forecast(leaders);
        self.recycler.record(history, &forecast);
        if is_first {
            notes.near_miss = Some((history.len(), forecast));
        }
    }
}

fn forecast(leaders: &[Candidate]) -> Forecast {
    let weight = |leader: &Candidate| (leader.logit - leaders[0].logit).exp();
    let total: f32 = leaders.iter().map(weight).sum();
    leaders.iter().map(|leader| (leader.token, weight(leader) / total)).collect()
}
