//! The tokens that might come next, and what speaks for each.

use super::Writer;
use super::recycle::{ORDERS, Recycler};
use super::suffix::{self, Match};
use crate::sampling::Noise;

/// Only this many of the best matches put their token forward.
const MATCHES: usize = 24;

/// Indices into `Nominee::features`.
mod feature {
    use super::ORDERS;

    pub const CONSTANT: usize = 0;
    pub const HIT_RATE: usize = 1;
    pub const NOISE: usize = 2;
    pub const MATCHED: usize = 3;
    pub const MATCH_LENGTH: usize = 4;
    pub const MATCH_LIKENESS: usize = 5;
    pub const MATCH_IN_OUTPUT: usize = 6;
    pub const MATCH_VOTES: usize = 7;
    pub const MATCH_REPEATS: usize = 8;
    /// The rest have one place for each order of the recycler.
    pub const CONTEXT_KNOWN: usize = 9;
    pub const RECYCLED: usize = CONTEXT_KNOWN + ORDERS;
    pub const RECYCLED_OFTEN: usize = RECYCLED + ORDERS;
    pub const COUNT: usize = RECYCLED_OFTEN + ORDERS;
}

pub(super) type Features = [f32; feature::COUNT];

pub(super) struct Nominee {
    pub token: u32,
    pub features: Features,
}

pub(super) fn gather(recycler: &Recycler, writer: &Writer, history: &[u32]) -> Vec<Nominee> {
    use feature::*;
    let mut nominees = Vec::new();

    let mut matches: Vec<Match> = suffix::matches(history).collect();
    matches.sort_by_key(|found| std::cmp::Reverse(found.length));
    matches.truncate(MATCHES);
    let vote = |found: &Match| found.length.pow(2) as f32;
    let votes: f32 = matches.iter().map(vote).sum();
    for found in &matches {
        let features = nominate(&mut nominees, history[found.next]);
        if features[MATCHED] == 0.0 {
            features[MATCHED] = 1.0;
            features[MATCH_LENGTH] = (found.length as f32).ln();
            features[MATCH_LIKENESS] = found.likeness;
            features[MATCH_IN_OUTPUT] = f32::from(found.next >= writer.prompt_len);
        } else {
            features[MATCH_REPEATS] += (1.0 - features[MATCH_REPEATS]) / 2.0;
        }
        features[MATCH_VOTES] += vote(found) / votes;
    }

    let entries = recycler.lookup(history);
    for (order, entry) in entries.iter().enumerate() {
        let Some(entry) = entry else { continue };
        let trust = 1.0 - 1.0 / entry.visits as f32;
        for (token, probability) in entry.successors() {
            let features = nominate(&mut nominees, token);
            features[RECYCLED + order] = probability.sqrt();
            features[RECYCLED_OFTEN + order] = probability * trust;
        }
    }

    // The noise of the coming draw is known already, and says which nominees are in luck.
    let noise = Noise::new(writer.seed, history.len());
    for Nominee { token, features } in &mut nominees {
        features[CONSTANT] = 1.0;
        features[HIT_RATE] = writer.hit_rate;
        if writer.samples() {
            features[NOISE] = writer.temperature.min(1.0) * noise.gumbel(*token) as f32;
        }
        for (order, entry) in entries.iter().enumerate() {
            features[CONTEXT_KNOWN + order] = f32::from(entry.is_some());
        }
    }
    nominees
}

fn nominate(nominees: &mut Vec<Nominee>, token: u32) -> &mut Features {
    let index = nominees.iter().position(|nominee| nominee.token == token).unwrap_or_else(|| {
        let features = Features::default();
        nominees.push(Nominee { token, features });
        nominees.len() - 1
    });
    &mut nominees[index].features
}
