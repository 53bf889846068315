//! Finds the trellis codes of a block of columns, for many rows at once.
//!
//! A path's state is the lowest bit of the last code and of the next. Each state keeps the best path
//! that leads to it, and what that path's errors ask of the weights still to come.

use std::array::from_fn;
use std::hint::select_unpredictable;

use citric_formats::{BLOCK, Trellis};
use citric_kernels::Isa;

/// Rows that are searched side by side. Loops over fewer would be unrolled, and not vectorised.
pub const ROWS: usize = 128;

pub type Lanes = [f32; ROWS];

/// How errors within a block bear on each other. Everything is in the order of the path.
pub struct Loss<'a> {
    /// Of a squared error at each place.
    pub costs: &'a [f32; BLOCK],
    /// The value that is wanted at a place falls by `shares[place][earlier]` times the one that was
    /// chosen earlier.
    pub shares: &'a [[f32; BLOCK]; BLOCK],
}

/// Each row's codes, in the order of its columns. `wanted` is in units of the levels, from their middle.
pub fn search(
    isa: Isa,
    trellis: Trellis,
    loss: &Loss,
    wanted: &[Lanes; BLOCK],
) -> [[u8; BLOCK]; ROWS] {
    let mut paths = Paths {
        totals: [[0.0; ROWS], [0.0; ROWS], [f32::INFINITY; ROWS], [f32::INFINITY; ROWS]],
        wanted: wanted.map(|lanes| [lanes; STATES]),
        steps: [[[0; ROWS]; STATES]; BLOCK],
    };
    isa.vectorized(
        #[inline(always)]
        || {
            for place in 0..BLOCK {
                paths.extend(trellis, loss, place);
            }
        },
    );
    from_fn(|row| paths.trace_back(row))
}

/// A state is twice the lowest bit of a code, plus that of the next.
const STATES: usize = 4;

struct Paths {
    totals: [Lanes; STATES],
    wanted: [[Lanes; STATES]; BLOCK],
    /// The code by which the best path reached a state. Its lowest bit is the state's own, so the
    /// lowest bit of the code before stands in its place.
    steps: [[[u8; ROWS]; STATES]; BLOCK],
}

impl Paths {
    #[inline(always)]
    fn extend(&mut self, trellis: Trellis, loss: &Loss, place: usize) {
        let (mut totals, mut values) = ([[0.0; ROWS]; STATES], [[0.0; ROWS]; STATES]);
        let (mut steps, cost) = ([[0_u32; ROWS]; STATES], loss.costs[place]);
        for (state, before) in (0..2 * STATES).map(|branch| (branch / 2, branch % 2)) {
            let (own, next) = (state / 2, state % 2);
            let (from, first) =
                (2 * before + own, Trellis::index(own as u8, (before ^ next) as u8));
            let wanted = &self.wanted[place][from];
            let (counts, found) = nearest(trellis, first, wanted);
            for row in 0..ROWS {
                let error = wanted[row] - found[row];
                let total = self.totals[from][row] + cost * error * error;
                let is_best = (before == 0) | (total < totals[state][row]);
                let step = 2 * counts[row] + before as u32;
                totals[state][row] = select_unpredictable(is_best, total, totals[state][row]);
                values[state][row] = select_unpredictable(is_best, found[row], values[state][row]);
                steps[state][row] = select_unpredictable(is_best, step, steps[state][row]);
            }
        }
        self.totals = totals;
        let kept = self.steps[place].as_flattened_mut();
        kept.iter_mut().zip(steps.as_flattened()).for_each(|(kept, &step)| *kept = step as u8);
        for (wanted, shares) in self.wanted.iter_mut().zip(loss.shares).skip(place + 1) {
            let share = shares[place];
            for row in 0..ROWS {
                let old = [wanted[0][row], wanted[1][row], wanted[2][row], wanted[3][row]];
                for state in 0..STATES {
                    let was_odd = steps[state][row] & 1 == 1;
                    let old = select_unpredictable(was_odd, old[2 + state / 2], old[state / 2]);
                    wanted[state][row] = old - share * values[state][row];
                }
            }
        }
    }

    fn trace_back(&self, row: usize) -> [u8; BLOCK] {
        // The code beyond the end counts as even.
        let mut state = if self.totals[2][row] < self.totals[0][row] { 2 } else { 0 };
        let mut codes = [0; BLOCK];
        for (place, steps) in self.steps.iter().enumerate().rev() {
            let (step, own) = (steps[usize::from(state)][row], state / 2);
            codes[Trellis::column(place)] = step & !1 | own;
            state = 2 * (step & 1) + own;
        }
        codes
    }
}

/// Among every fourth level from the `first`: how many lie below the nearest, and its value.
#[inline(always)]
fn nearest(trellis: Trellis, first: usize, wanted: &Lanes) -> ([u32; ROWS], Lanes) {
    let level = |index: usize| f32::from(trellis.levels()[index]) - trellis.middle();
    let (mut counts, mut values) = ([0; ROWS], [level(first); ROWS]);
    for index in (first + 4..trellis.levels().len()).step_by(4) {
        let (higher, border) = (level(index), (level(index - 4) + level(index)) / 2.0);
        for ((count, value), &wanted) in counts.iter_mut().zip(&mut values).zip(wanted) {
            *count += u32::from(wanted > border);
            *value = select_unpredictable(wanted > border, higher, *value);
        }
    }
    (counts, values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    const PLAIN: Loss = Loss { costs: &[1.0; BLOCK], shares: &[[0.0; BLOCK]; BLOCK] };

    #[test]
    fn gaussian_weights_lose_less_than_in_the_best_plain_table() {
        let (steps, plain) = ([0.0591, 0.0783, 0.0914, 0.0562], [0.1175, 0.0345, 0.0095, 0.0025]);
        for ((trellis, step), plain) in Trellis::ALL.into_iter().zip(steps).zip(plain) {
            let (mut random, mut sum) = (Random(1), 0.0);
            for _ in 0..12 {
                let wanted = from_fn(|_| from_fn(|_| random.normal() / step));
                for (row, codes) in search(Isa::SCALAR, trellis, &PLAIN, &wanted).iter().enumerate()
                {
                    let values = trellis.values(codes);
                    let error = |place: usize| wanted[place][row] - values[Trellis::column(place)];
                    sum += (0..BLOCK).map(|place| (error(place) * step).powi(2)).sum::<f32>();
                }
            }
            assert!(sum / ((12 * BLOCK * ROWS) as f32) < 0.8 * plain, "{trellis:?}: {sum}");
        }
    }

    #[test]
    fn codes_are_found_again_from_what_they_ask_for() {
        let mut random = Random(2);
        let shares: [[f32; BLOCK]; BLOCK] = from_fn(|_| from_fn(|_| random.normal() / 4.0));
        for (trellis, isa) in Trellis::ALL.into_iter().zip(Isa::available().into_iter().cycle()) {
            let codes: [[u8; BLOCK]; ROWS] =
                from_fn(|_| from_fn(|_| random.below(1 << trellis.bits()) as u8));
            let value = |row: usize, place| trellis.values(&codes[row])[Trellis::column(place)];
            let wanted = from_fn(|place| {
                from_fn(|row| {
                    let owed = (0..place).map(|at| shares[place][at] * value(row, at));
                    value(row, place) + owed.sum::<f32>()
                })
            });
            assert_eq!(search(isa, trellis, &Loss { shares: &shares, ..PLAIN }, &wanted), codes);
        }
    }
}
