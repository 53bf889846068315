//! The model's own best tokens at earlier steps, filed under the tokens that led to them.

use crate::sampling::mix;

/// Contexts of 1 to this many tokens are remembered.
pub(super) const ORDERS: usize = 3;

const SLOTS: usize = 1 << 16;

/// Tokens for each context.
pub(super) const KEPT: usize = 4;

/// A context's probabilities are a mean over about this many of its latest visits.
const MEMORY: u32 = 3;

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

impl Default for Recycler {
    fn default() -> Self {
        Self { slots: vec![Entry::default(); SLOTS] }
    }
}

impl Recycler {
    /// Files the best tokens after `history`, given in falling order with their probabilities.
    pub fn record(&mut self, history: &[u32], forecast: &[(u32, f32)]) {
        for (slot, tag) in contexts(history) {
            let entry = &mut self.slots[slot];
            if entry.tag != tag {
                *entry = Entry { tag, ..Entry::default() };
            }
            entry.blend(forecast.iter().copied().take(KEPT));
        }
    }

    /// What is known about the last token of `history` (order 0), its last two, and so on.
    pub fn lookup(&self, history: &[u32]) -> impl Iterator<Item = (usize, &Entry)> {
        contexts(history).enumerate().filter_map(|(order, (slot, tag))| {
            let entry = &self.slots[slot];
            (entry.tag == tag).then_some((order, entry))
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
