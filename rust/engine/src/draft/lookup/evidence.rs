//! The tokens that might come next, and what speaks for each.

use super::notes::Notes;
use super::recycle::{KEPT, ORDERS, Recycler};
use super::suffix::Match;
use crate::sampling::Noise;

// The places in `Features`. Those of a match describe the longest one for the token.
const CONSTANT: usize = 0;
const NOISE: usize = 1;
const IN_TEXT: usize = 2;
const PASSED_OVER: usize = 3;
const NEAR_MISS: usize = 4;
const MATCHED: usize = 5;
const MATCH_LENGTH: usize = 6;
const MATCH_LIKENESS: usize = 7;
const MATCH_NEARNESS: usize = 8;
const MATCH_IN_OUTPUT: usize = 9;
const MATCH_LENGTH_IN_OUTPUT: usize = 10;
const MATCH_VOTES: usize = 11;
const MATCH_REPEATS: usize = 12;
// These have one place for each order of the recycler.
const RECYCLED: usize = 13;
const RECYCLED_OFTEN: usize = RECYCLED + ORDERS;

pub(super) type Features = [f32; RECYCLED_OFTEN + ORDERS];

/// The weights from which learning starts, fitted to SmolLM2-360M's greedy replies to 72 questions
/// of Spec-Bench. The weight of the noise is a guess. Models copy from the prompt far more readily
/// than from what they have just said, hence the negative ones.
pub(super) const PRIOR: Features = {
    let mut weights = [1.5; _];
    weights[CONSTANT] = -3.4;
    weights[NOISE] = 0.8;
    weights[IN_TEXT] = 0.7;
    weights[PASSED_OVER] = 1.0;
    weights[NEAR_MISS] = 1.0;
    weights[MATCHED] = 0.5;
    weights[MATCH_LENGTH] = 1.15;
    weights[MATCH_LIKENESS] = 2.25;
    weights[MATCH_NEARNESS] = -3.4;
    weights[MATCH_IN_OUTPUT] = -0.3;
    weights[MATCH_LENGTH_IN_OUTPUT] = -1.55;
    weights[MATCH_VOTES] = 2.2;
    weights[MATCH_REPEATS] = 1.0;
    weights[RECYCLED_OFTEN] = 0.45;
    weights[RECYCLED_OFTEN + 1] = 0.65;
    weights[RECYCLED_OFTEN + 2] = 2.1;
    weights
};

pub(super) struct Nominee {
    pub token: u32,
    pub features: Features,
}

pub(super) fn gather(recycler: &Recycler, notes: &Notes, history: &[u32]) -> Vec<Nominee> {
    let mut nominees = Vec::new();
    nominate_matches(&mut nominees, notes, history);
    for (order, entry) in recycler.lookup(history) {
        let trust = 1.0 - 1.0 / entry.visits as f32;
        for (token, probability) in entry.successors() {
            let features = nominate(&mut nominees, token);
            features[RECYCLED + order] = probability.sqrt();
            features[RECYCLED_OFTEN + order] = probability * trust;
        }
    }
    if let Some((position, forecast)) = &notes.near_miss
        && *position == history.len()
    {
        for &(token, probability) in forecast.iter().take(KEPT) {
            nominate(&mut nominees, token)[NEAR_MISS] = probability.sqrt();
        }
    }

    // The noise of the coming draw is known already, and says which nominees are in luck.
    let noise = Noise::new(notes.seed, history.len());
    for Nominee { token, features } in &mut nominees {
        features[CONSTANT] = 1.0;
        features[IN_TEXT] =
            f32::from(features[MATCHED] > 0.0 || notes.index.contains(history, *token));
        features[PASSED_OVER] = notes.passed_over.get(token).map_or(0.0, |p| p.min(1.0).sqrt());
        if notes.samples() {
            features[NOISE] = notes.temperature.min(1.0) * noise.gumbel(*token) as f32;
        }
    }
    nominees
}

fn nominate_matches(nominees: &mut Vec<Nominee>, notes: &Notes, history: &[u32]) {
    let matches = notes.index.matches(history);
    let vote = |found: &Match| found.length.pow(2) as f32;
    let votes: f32 = matches.iter().map(vote).sum();
    for found in &matches {
        let features = nominate(nominees, history[found.next]);
        if features[MATCHED] == 0.0 {
            let (length, in_output) =
                ((found.length as f32).ln(), f32::from(found.next >= notes.prompt_len));
            features[MATCHED] = 1.0;
            features[MATCH_LENGTH] = length;
            features[MATCH_LIKENESS] = found.likeness;
            features[MATCH_NEARNESS] = ((history.len() - found.next + 2) as f32).ln().recip();
            features[MATCH_IN_OUTPUT] = in_output;
            features[MATCH_LENGTH_IN_OUTPUT] = length * in_output;
        } else {
            features[MATCH_REPEATS] += (1.0 - features[MATCH_REPEATS]) / 2.0;
        }
        features[MATCH_VOTES] += vote(found) / votes;
    }
}

fn nominate(nominees: &mut Vec<Nominee>, token: u32) -> &mut Features {
    let index = nominees.iter().position(|nominee| nominee.token == token).unwrap_or_else(|| {
        nominees.push(Nominee { token, features: Features::default() });
        nominees.len() - 1
    });
    &mut nominees[index].features
}
