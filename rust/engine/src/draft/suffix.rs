//! Earlier places where the text ended as it does now.

/// Matches are not told apart beyond this length.
const LONGEST: usize = 32;

/// The search ends after this many matches of full length, which bounds it on repetitive text.
const ENOUGH: usize = 8;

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

/// The matches of every suffix of `history`, latest first.
///
/// A plain scan needs no index to build or roll back, and reads 4 bytes for each position where
/// attention reads thousands.
pub(super) fn matches(history: &[u32]) -> impl Iterator<Item = Match> {
    let last = history.last().copied();
    let mut full_length = 0;
    (1..history.len())
        .rev()
        .filter(move |&next| Some(history[next - 1]) == last)
        .map(|next| {
            let pairs = history[..next].iter().rev().zip(history.iter().rev());
            let agreement = pairs.map(|(then, now)| then == now);
            let length = agreement.clone().take(LONGEST).take_while(|&same| same).count();
            let beyond = agreement.skip(length).take(NEIGHBOURHOOD).filter(|&same| same);
            Match { next, length, likeness: beyond.count() as f32 / NEIGHBOURHOOD as f32 }
        })
        .take_while(move |found| {
            full_length += usize::from(found.length == LONGEST);
            full_length <= ENOUGH
        })
}
