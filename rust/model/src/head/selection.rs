//! Picking about a thousand best scores out of a vocabulary, with no serial pass over it.

use std::ops::Range;

use citric_pool::Team;

use super::{Candidate, Query};
use crate::rows::Rows;

/// The cut-off is the score of about this rank in an even sample of the scores. A shortlist's
/// length then varies by about an eighth.
const SAMPLE_RANK: usize = 64;

/// Tokens in one piece of work. No result depends on it.
const PART: usize = 8192;

pub struct Selection {
    vocab: usize,
    count: usize,
    /// `[query][part]`
    parts: Vec<Part>,
    cutoffs: Vec<f32>,
}

#[derive(Default)]
struct Part {
    best_sampled: Vec<f32>,
    listed: Vec<u32>,
}

/// Cuts `scores` down to the best `count`, and returns the least of them if there are as many.
fn keep_best(scores: &mut Vec<f32>, count: usize) -> Option<f32> {
    let least = (scores.len() >= count)
        .then(|| *scores.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1);
    scores.truncate(count);
    least
}

impl Selection {
    pub fn new(vocab: usize, count: usize) -> Self {
        Self { vocab, count, parts: Vec::new(), cutoffs: Vec::new() }
    }

    /// Lists, for each query, about `count` tokens with the best scores and the tokens that it
    /// includes, by rising id. Their logits are not set.
    pub fn select(
        &mut self,
        team: &Team,
        scores: &Rows,
        queries: &[Query],
        shortlists: &mut [Vec<Candidate>],
    ) {
        let Self { vocab, count, .. } = *self;
        let per_query = vocab.div_ceil(PART);
        let place = |index: usize| -> (usize, Range<usize>) {
            let start = index % per_query * PART;
            (index / per_query, start..vocab.min(start + PART))
        };
        let wanted = |query: usize| count.saturating_add(queries[query].include.len());
        // An odd stride does not fall into step with the patterns of a vocabulary.
        let stride = |query: usize| (wanted(query) / SAMPLE_RANK) | 1;
        let rank = |query: usize| wanted(query).div_ceil(stride(query));
        let parts = first(&mut self.parts, queries.len() * per_query);

        team.for_each_mut(parts, |index, part, _| {
            let (query, tokens) = place(index);
            let sampled =
                (tokens.start.next_multiple_of(stride(query))..tokens.end).step_by(stride(query));
            part.best_sampled.clear();
            part.best_sampled.extend(sampled.map(|token| scores[query][token]));
            keep_best(&mut part.best_sampled, rank(query));
        });
        let cutoffs = first(&mut self.cutoffs, queries.len());
        team.for_each_mut(cutoffs, |query, cutoff, _| {
            let parts = &parts[query * per_query..][..per_query];
            let mut sampled = parts.iter().flat_map(|part| &part.best_sampled).copied().collect();
            *cutoff = keep_best(&mut sampled, rank(query))
                .filter(|_| wanted(query) < vocab)
                .unwrap_or(f32::NEG_INFINITY);
        });
        team.for_each_mut(parts, |index, part, _| {
            let (query, tokens) = place(index);
            // NaN is never below the cut-off, so a broken model shows in the logits.
            let is_out = |score: &f32| *score < cutoffs[query];
            part.listed.clear();
            for (first, scores) in
                (tokens.start as u32..).step_by(16).zip(scores[query][tokens].chunks(16))
            {
                if !scores.iter().fold(true, |all, score| all & is_out(score)) {
                    part.listed.extend(
                        (first..)
                            .zip(scores)
                            .filter(|(_, score)| !is_out(score))
                            .map(|(token, _)| token),
                    );
                }
            }
        });

        team.for_each_mut(shortlists, |query, shortlist, _| {
            let listed =
                parts[query * per_query..][..per_query].iter().flat_map(|part| &part.listed);
            shortlist.clear();
            shortlist.extend(
                listed.chain(queries[query].include).map(|&token| Candidate { token, logit: 0.0 }),
            );
            shortlist.sort_by_key(|candidate| candidate.token);
            shortlist.dedup_by_key(|candidate| candidate.token);
        });
    }
}

/// The first `len` values, adding some if need be. The rest keep their allocations for later.
pub fn first<T: Default>(values: &mut Vec<T>, len: usize) -> &mut [T] {
    values.resize_with(values.len().max(len), T::default);
    &mut values[..len]
}

#[cfg(test)]
mod tests {
    use citric_pool::Pool;

    use super::*;

    #[test]
    fn lists_the_best_scores_and_the_included_tokens() {
        let (vocab, rng) = (50_001, &mut fastrand::Rng::with_seed(3));
        let mut scores = Rows::default();
        scores.reshape(2, vocab).values().fill_with(|| rng.f32());
        let queries =
            [Query { output: 0, include: &[] }, Query { output: 1, include: &[50_000, 7, 7] }];
        let mut shortlists = [Vec::new(), Vec::new()];
        Pool::new(Some(3)).unwrap().run(|team| {
            Selection::new(vocab, 1000).select(team, &scores, &queries, &mut shortlists);
            for (query, shortlist) in shortlists.iter().enumerate() {
                let tokens: Vec<u32> = shortlist.iter().map(|candidate| candidate.token).collect();
                let included = |token: &u32| queries[query].include.contains(token);
                let score = |token: &u32| scores[query][*token as usize];
                let least =
                    tokens.iter().filter(|token| !included(token)).map(score).fold(1.0, f32::min);
                let expected =
                    (0..vocab as u32).filter(|token| included(token) || score(token) >= least);
                assert!(expected.eq(tokens.iter().copied()));
                assert!((700..1400).contains(&tokens.len()));
            }
            Selection::new(vocab, vocab).select(team, &scores, &queries, &mut shortlists);
            assert_eq!(shortlists[0].len(), vocab);
        });
    }
}
