//! A step's rows, grouped by the experts that they pass.

use std::ops::Range;

/// Each pair of a row and one of its experts has a *slot*. An expert's slots are consecutive, and
/// follow those of the expert before it.
#[derive(Default)]
pub struct Routes {
    /// For each slot, its row.
    rows: Vec<usize>,
    /// For each expert, its slots.
    slots: Vec<Range<usize>>,
}

impl Routes {
    /// Starts afresh, with room for a row for each of `chosen`.
    pub fn reserve(&mut self, experts: usize, chosen: impl Iterator<Item = usize>) {
        self.slots.clear();
        self.slots.resize(experts, 0..0);
        chosen.for_each(|expert| self.slots[expert].end += 1);
        let mut total = 0;
        for slots in &mut self.slots {
            (*slots, total) = (total..total, total + slots.end);
        }
        self.rows.resize(total, 0);
    }

    /// Gives a row the expert's next slot, and returns it.
    pub fn add(&mut self, expert: usize, row: usize) -> usize {
        let slot = self.slots[expert].end;
        (self.rows[slot], self.slots[expert].end) = (row, slot + 1);
        slot
    }

    /// For each slot, its row.
    pub fn rows(&self) -> &[usize] {
        &self.rows
    }

    /// Each expert that has any rows, with its slots.
    pub fn awake(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.slots.iter().cloned().enumerate().filter(|(_, slots)| !slots.is_empty())
    }
}
