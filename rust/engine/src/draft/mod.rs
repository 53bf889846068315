//! Guessing the next tokens without running the model.
//!
//! Tokens are put forward by matches of the text's suffix in prompt and output, and by the model's
//! own best tokens at earlier rows. A small linear model weighs the evidence for each and gives its
//! chance of being right. Guesses only ever affect speed.

mod cost;
mod evidence;
mod ranker;
mod recycle;
mod suffix;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

pub(crate) use cost::CostModel;
use ranker::Ranker;
use recycle::Recycler;
use suffix::SuffixIndex;

use crate::backend::Candidate;

/// A row's best tokens in falling order, each with its share of their probability.
type Forecast = Vec<(u32, f32)>;

/// What the drafter knows about one request besides its tokens.
pub(crate) struct Notes {
    prompt_len: usize,
    temperature: f32,
    seed: u64,
    index: SuffixIndex,
    /// The probability that each token has had so far without being chosen. What the model nearly
    /// said, it often says later.
    passed_over: HashMap<u32, f32>,
    /// The forecast after the latest rejected token, and the position it is for. The true token is
    /// often a near synonym, followed by the same thing.
    near_miss: Option<(usize, Forecast)>,
}

impl Notes {
    pub fn new(prompt_len: usize, temperature: f32, seed: u64) -> Self {
        Self {
            prompt_len,
            temperature,
            seed,
            index: SuffixIndex::default(),
            passed_over: HashMap::new(),
            near_miss: None,
        }
    }

    fn samples(&self) -> bool {
        self.temperature > 0.0
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Guess {
    pub token: u32,
    /// The estimated probability that the request picks this token.
    pub chance: f32,
}

/// One drafter serves all the requests of an engine, and learns from them all.
#[derive(Default)]
pub(crate) struct Drafter {
    recycler: Recycler,
    /// For greedy requests, and for sampled ones.
    rankers: [Ranker; 2],
}

impl Drafter {
    /// The likeliest token after `history`.
    pub fn guess(&self, notes: &Notes, history: &[u32]) -> Option<Guess> {
        let nominees = evidence::gather(&self.recycler, notes, history);
        self.rankers[usize::from(notes.samples())].best(&nominees)
    }

    /// Learns from a row that the reply keeps: `token` was chosen after `history`, where the best
    /// tokens were `leaders`.
    pub fn learn(&mut self, notes: &mut Notes, history: &[u32], token: u32, leaders: &[Candidate]) {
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
    pub fn salvage(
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
