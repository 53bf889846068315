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

use notes::{Forecast, Notes};
use ranker::{Guess, Ranker};
use recycle::Recycler;

use super::drafter::{Drafter, Stream, Verified, Wanted};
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

impl Drafter for LookupDrafter {
    fn propose(&mut self, wanted: &mut [Wanted]) -> Vec<Vec<f32>> {
        let draft = |wanted: &mut Wanted| {
            let notes = notes_on(&mut self.notes, wanted.stream);
            let (mut chances, mut chance) = (Vec::new(), 1.0);
            while chances.len() < wanted.max_len
                && let Some(guess) = self.guesser.guess(notes, wanted.tokens)
            {
                chance *= guess.chance;
                if chance < wanted.min_chance || wanted.stop_tokens.contains(&guess.token) {
                    break;
                }
                wanted.tokens.push(guess.token);
                chances.push(chance);
            }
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
