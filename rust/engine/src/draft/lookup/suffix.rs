//! Earlier places where the text ended as it does now.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::iter::successors;

use crate::sampling::mix;

/// Matches are not told apart beyond this length.
const LONGEST: usize = 32;

/// Only this many of the best matches are wanted.
const MATCHES: usize = 24;

/// The lengths of the n-grams that are indexed. The long ones find an old, long match behind many
/// recent, short ones.
const NGRAMS: [usize; 4] = [1, 2, 4, 12];

/// How far back from a match the tokens are compared for `Match::likeness`.
const NEIGHBOURHOOD: usize = 12;

pub(super) struct Match {
    /// Where the token that followed the match is.
    pub next: usize,
    pub length: usize,
    /// The share of the tokens before the first difference that agree again. It is high where a
    /// copy resumes after a changed word.
    pub likeness: f32,
}

/// Hash chains over the accepted tokens of one request, so that a search costs the same however
/// long the text is. The few tokens after those, such as a draft, are scanned.
#[derive(Default)]
pub(super) struct SuffixIndex {
    /// Where each n-gram last ended, by its hash.
    latest: HashMap<u64, u32>,
    /// For each token, where the n-grams that end with it ended before; 0 if nowhere.
    earlier: Vec<[u32; NGRAMS.len()]>,
}

impl SuffixIndex {
    /// Indexes the new tokens of `history`. No later call may take them back.
    pub fn extend(&mut self, history: &[u32]) {
        for end in self.earlier.len() + 1..=history.len() {
            let link = |n| self.latest.insert(hash(&history[..end], n), end as u32).unwrap_or(0);
            self.earlier.push(NGRAMS.map(link));
        }
    }

    pub fn contains(&self, history: &[u32], token: u32) -> bool {
        self.latest.contains_key(&hash(&[token], 1))
            || history[self.earlier.len()..].contains(&token)
    }

    /// The longest matches of a suffix of `history`, and among equals the latest, best first.
    pub fn matches(&self, history: &[u32]) -> Vec<Match> {
        let unindexed = (self.earlier.len() + 1..history.len()).rev();
        let mut places: Vec<usize> =
            unindexed.filter(|&next| history.last() == Some(&history[next - 1])).collect();
        for (chain, n) in NGRAMS.into_iter().enumerate() {
            let latest = self.latest.get(&hash(history, n)).copied();
            let earlier =
                |&end: &u32| Some(self.earlier[end as usize - 1][chain]).filter(|&e| e > 0);
            let ends = successors(latest, earlier).map(|end| end as usize);
            places.extend(ends.filter(|&end| end < history.len()).take(MATCHES));
        }
        places.sort_unstable();
        places.dedup();

        let agreement = |next: usize| {
            let pairs = history[..next].iter().rev().zip(history.iter().rev());
            pairs.map(|(then, now)| then == now)
        };
        let length = |next| agreement(next).take(LONGEST).take_while(|&same| same).count();
        let mut ranked: Vec<_> = places.into_iter().map(|next| (length(next), next)).collect();
        ranked.sort_unstable_by_key(|&rank| Reverse(rank));
        let describe = |(length, next)| {
            let beyond = agreement(next).skip(length).take(NEIGHBOURHOOD).filter(|&same| same);
            Match { next, length, likeness: beyond.count() as f32 / NEIGHBOURHOOD as f32 }
        };
        // Two n-grams may share a hash, and then nothing matches.
        ranked.into_iter().filter(|&(length, _)| length > 0).take(MATCHES).map(describe).collect()
    }
}

/// Of the last `n` tokens of `text`.
fn hash(text: &[u32], n: usize) -> u64 {
    text.iter().rev().take(n).fold(mix(n as u64), |hash, &token| mix(hash ^ u64::from(token)))
}
