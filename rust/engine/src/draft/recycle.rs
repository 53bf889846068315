//! The model's own best tokens at earlier steps, filed under the tokens that led to them.

use crate::backend::Candidate;
use crate::sampling::mix;

/// Contexts of 1 to this many tokens are remembered.
pub(super) const ORDERS: usize = 3;

const SLOTS: usize = 1 << 16;
const KEPT: usize = 4;

/// A context's probabilities are a mean over about this many of its latest visits.
const MEMORY: u32 = 6;

#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    tag: u32,
    pub visits: u32,
    /// Tokens and their probabilities; 0 marks a free place.
    successors: [(u32, f32); KEPT],
}

impl Entry {
    pub fn successors(&self) -> impl Iterator<Item = (u32, f32)> {
        self.successors.into_iter().filter(|&(_, probability)| probability > 0.0)
    }

    fn blend(&mut self, seen: impl Iterator<Item = (u32, f32)>) {
        self.visits = self.visits.saturating_add(1);
        let rate = 1.0 / self.visits.min(MEMORY) as f32;
        self.successors.iter_mut().for_each(|(_, probability)| *probability *= 1.0 - rate);
        for (token, probability) in seen {
            let share = rate * probability;
            if let Some(known) = self.successors.iter_mut().find(|known| known.0 == token) {
                known.1 += share;
            } else if let Some(weakest) =
                self.successors.iter_mut().min_by(|a, b| a.1.total_cmp(&b.1))
                && weakest.1 < share
            {
                *weakest = (token, share);
            }
        }
    }
}

/// A hash table of fixed size in which a new context overwrites an old one.
pub(super) struct Recycler {
    slots: Vec<Entry>,
}

impl Recycler {
    pub fn new() -> Self {
        Self { slots: vec![Entry::default(); SLOTS] }
    }

    /// Files `leaders`, the best tokens after `history` in falling order.
    pub fn record(&mut self, history: &[u32], leaders: &[Candidate]) {
        let weight = |candidate: &Candidate| (candidate.logit - leaders[0].logit).exp();
        let total: f32 = leaders.iter().map(weight).sum();
        for (slot, tag) in contexts(history) {
            let entry = &mut self.slots[slot];
            if entry.tag != tag {
                *entry = Entry { tag, ..Entry::default() };
            }
            entry.blend(
                leaders.iter().take(KEPT).map(|leader| (leader.token, weight(leader) / total)),
            );
        }
    }

    /// What is known about the last token of `history`, its last two, and so on.
    pub fn lookup(&self, history: &[u32]) -> [Option<&Entry>; ORDERS] {
        let mut contexts = contexts(history);
        std::array::from_fn(|_| {
            let (slot, tag) = contexts.next()?;
            Some(&self.slots[slot]).filter(|entry| entry.tag == tag)
        })
    }
}

/// The slot and the tag of each order's context. No tag is 0, which an empty slot has.
fn contexts(history: &[u32]) -> impl Iterator<Item = (usize, u32)> {
    history.iter().rev().take(ORDERS).scan(1, |hash, &token| {
        *hash = mix(*hash ^ (u64::from(token) << 8));
        Some((*hash as usize % SLOTS, (*hash >> 32) as u32 | 1))
    })
}
