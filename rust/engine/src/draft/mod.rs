//! Guessing the next tokens without running the model.
//!
//! Two sources put tokens forward: matches of the text's suffix in prompt and output, and the
//! model's best tokens after the same few tokens at earlier steps. A small linear model weighs
//! the evidence for each and gives its chance of being right. Guesses only ever affect speed.

mod cost;
mod evidence;
mod ranker;
mod recycle;
mod suffix;
#[cfg(test)]
mod tests;

pub(crate) use cost::CostModel;
use ranker::Ranker;
use recycle::Recycler;

use crate::backend::Candidate;

/// What the drafter knows about one request besides its tokens.
#[derive(Clone, Debug)]
pub struct Writer {
    prompt_len: usize,
    temperature: f32,
    seed: u64,
    /// The recent share of tokens that the drafter would have guessed.
    hit_rate: f32,
}

impl Writer {
    pub fn new(prompt_len: usize, temperature: f32, seed: u64) -> Self {
        Self { prompt_len, temperature, seed, hit_rate: 0.3 }
    }

    fn samples(&self) -> bool {
        self.temperature > 0.0
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub token: u32,
    /// The estimated probability that the request picks this token.
    pub chance: f32,
}

/// One drafter serves all the requests of an engine, and learns from them all.
pub struct Drafter {
    recycler: Recycler,
    /// For greedy requests, and for sampled ones.
    rankers: [Ranker; 2],
}

impl Default for Drafter {
    fn default() -> Self {
        Self { recycler: Recycler::new(), rankers: Default::default() }
    }
}

impl Drafter {
    /// The likeliest token after `history`.
    pub fn guess(&self, writer: &Writer, history: &[u32]) -> Option<Guess> {
        let nominees = evidence::gather(&self.recycler, writer, history);
        self.rankers[usize::from(writer.samples())].best(&nominees)
    }

    /// Learns that `token` followed `history`. Call it before recycling that step's leaders,
    /// which would give the answer away.
    pub fn learn(&mut self, writer: &mut Writer, history: &[u32], token: u32) {
        let nominees = evidence::gather(&self.recycler, writer, history);
        let ranker = &mut self.rankers[usize::from(writer.samples())];
        let hit = ranker.best(&nominees).is_some_and(|guess| guess.token == token);
        ranker.learn(&nominees, token);
        writer.hit_rate += (f32::from(hit) - writer.hit_rate) / 8.0;
    }

    /// Remembers the model's best tokens after `history`, given in falling order.
    pub fn recycle(&mut self, history: &[u32], leaders: &[Candidate]) {
        self.recycler.record(history, leaders);
    }

    /// The weights of the evidence, as greedy requests have shaped them.
    pub fn weights(&self) -> impl Iterator<Item = f32> {
        self.rankers[0].weights.into_iter()
    }
}
