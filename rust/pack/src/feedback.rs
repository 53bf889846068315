//! Rounds to Q4_0 column by column, each making up for the errors of those before it, as GPTQ does.
//!
//! A column makes up only for others of its span, which keeps the work and the moments small.

use std::array::from_fn;

use citric_formats::BLOCK;
use citric_kernels::Isa;
use citric_pool::Team;

use crate::moments::{LANES, Lanes, Moments, add_terms};
use crate::rotation::Rotation;
use crate::{encode, quantize};

/// The share by which each input's square is raised, so that a short text is not learnt by heart.
const DAMPING: f32 = 0.5;

pub struct Feedback {
    isa: Isa,
    /// What the inputs must pass through before they meet the codes.
    pub rotation: Option<Rotation>,
    spans: Vec<Span>,
    /// What a squared error costs in each column, once later ones have made up for it.
    costs: Vec<[f32; BLOCK]>,
}

struct Span {
    /// Its columns, those with the largest inputs first.
    order: Vec<usize>,
    /// For each of them, the share that it takes of each earlier one's error.
    shares: Vec<Vec<Lanes>>,
    costs: Vec<f32>,
}

impl Feedback {
    /// `None` if calibration broke down.
    pub fn new(isa: Isa, mut moments: Moments, team: &Team) -> Option<Self> {
        let (cols, span) = (moments.cols(), moments.span());
        // After rotation, damping would hide the outsized inputs that are most worth making up for.
        moments.damp(DAMPING);
        let rotation = Rotation::new(&moments);
        if let Some(rotation) = &rotation {
            moments.transform(team, |first, inputs| rotation.of_inputs(first, inputs));
        }
        let spans = team.map(cols.div_ceil(span), |index| {
            let order = Vec::from_iter(index * span..cols.min((index + 1) * span));
            isa.vectorized(
                #[inline(always)]
                || Span::new(&moments, order),
            )
        });
        let mut costs = vec![0.0; cols];
        for Span { order, costs: own, .. } in &spans {
            order.iter().zip(own).for_each(|(&col, &cost)| costs[col] = cost);
        }
        Some(Self { isa, rotation, spans, costs: quantize::block_weights(&costs)? })
    }

    /// Appends the blocks of up to [`LANES`] rows, which it uses up. `None` if no scale can hold
    /// some values.
    pub fn q4_0(&self, rows: &mut [[f32; BLOCK]], out: &mut Vec<u8>) -> Option<()> {
        if let Some(rotation) = &self.rotation {
            rotation.of_weights(rows.as_flattened_mut());
        }
        let blocks = self.costs.len();
        let pairs = rows.iter().zip(self.costs.iter().cycle());
        let scales = pairs.map(|(values, costs)| quantize::rough_q4_0_scale(values, costs));
        let scales = scales.collect::<Option<Vec<_>>>()?;
        let mut steps = vec![[0.0; LANES]; blocks];
        for (index, scale) in scales.iter().enumerate() {
            steps[index % blocks][index / blocks] = scale.to_f32();
        }

        // These hold the weights at first, and the levels in the end.
        let mut columns = vec![[0.0; LANES]; blocks * BLOCK];
        for (index, values) in rows.iter().enumerate() {
            let own = columns[index % blocks * BLOCK..].iter_mut().zip(values);
            own.for_each(|(column, &value)| column[index / blocks] = value);
        }
        self.isa.vectorized(
            #[inline(always)]
            || {
                for span in &self.spans {
                    span.round(&mut columns, &steps);
                }
            },
        );
        for (index, &scale) in scales.iter().enumerate() {
            let levels = from_fn(|at| columns[index % blocks * BLOCK + at][index / blocks] as i8);
            out.extend_from_slice(&encode::q4_0(scale, &levels));
        }
        Some(())
    }
}

impl Span {
    /// Factors the moments as the sum of `cost * shares * sharesᵀ` over the columns, from the last.
    #[inline(always)]
    fn new(moments: &Moments, mut order: Vec<usize>) -> Self {
        let square = |col: usize| moments.get(col, col);
        order.sort_by(|&a, &b| square(b).total_cmp(&square(a)));

        let (mut shares, mut costs) = (vec![Vec::new(); order.len()], vec![0.0; order.len()]);
        for (place, &col) in order.iter().enumerate().rev() {
            let mut own = vec![[0.0; LANES]; place / LANES + 1];
            for (sum, &other) in own.as_flattened_mut().iter_mut().zip(&order) {
                *sum = moments.get(col, other);
            }
            for (part, sums) in own.iter_mut().enumerate() {
                let later = shares.iter().zip(&costs).skip(place + 1);
                let terms = later.map(|(its, cost): (&Vec<Lanes>, &f32)| {
                    (-cost * its.as_flattened()[place], &its[part])
                });
                add_terms(sums, terms);
            }
            costs[place] = own.as_flattened()[place];
            own.as_flattened_mut().iter_mut().for_each(|share| *share /= costs[place]);
            shares[place] = own;
        }
        Self { order, shares, costs }
    }

    #[inline(always)]
    fn round(&self, columns: &mut [Lanes], steps: &[Lanes]) {
        let mut errors: Vec<Lanes> = Vec::with_capacity(self.order.len());
        for (&col, shares) in self.order.iter().zip(&self.shares) {
            let (column, steps) = (&mut columns[col], &steps[col / BLOCK]);
            let (mut wanted, mut error) = (*column, *column);
            add_terms(&mut wanted, shares.as_flattened().iter().copied().zip(&errors));
            for lane in 0..LANES {
                let level = (wanted[lane] / steps[lane]).clamp(-8.0, 7.0).round_ties_even();
                column[lane] = if steps[lane] == 0.0 { 0.0 } else { level };
                error[lane] -= column[lane] * steps[lane];
            }
            errors.push(error);
        }
    }
}

#[cfg(test)]
mod tests {
    use citric_checkpoint::Encoding;
    use citric_checkpoint::testing::{coded_values_of, on_team, stored_tensor};
    use citric_formats::InputMap;

    use super::*;
    use crate::testing::Random;

    /// Rows of 192, whose first columns share eight causes.
    fn inputs(random: &mut Random, mixing: &[[f32; 8]]) -> Vec<f32> {
        let mut rows = vec![0.0; 500 * 192];
        for row in rows.chunks_exact_mut(192) {
            let causes: [f32; 8] = from_fn(|_| random.normal());
            for (value, mixing) in row.iter_mut().zip(mixing) {
                *value =
                    random.normal() + mixing.iter().zip(causes).map(|(a, b)| a * b).sum::<f32>();
            }
        }
        rows
    }

    fn feedback(isa: Isa, cols: usize, inputs: &[f32]) -> Option<Feedback> {
        on_team(|team| {
            let mut moments = Moments::new(cols, 128);
            moments.add(isa, inputs, team);
            Feedback::new(isa, moments, team)
        })
    }

    /// The squared error of the outputs on unseen inputs, as a share of that of plain rounding.
    fn loss_share(isa: Isa, cols: usize, weight: impl Fn(&mut Random) -> f32) -> f32 {
        let mut random = Random(1);
        let mixing = Vec::from_iter((0..cols).map(|_| from_fn(|_| random.normal())));
        let (seen, unseen) = (inputs(&mut random, &mixing), inputs(&mut random, &mixing));
        let mut rows: Vec<[f32; BLOCK]> =
            Vec::from_iter((0..10 * cols / BLOCK).map(|_| from_fn(|_| weight(&mut random))));
        rows[6..8].fill([0.0; BLOCK]);
        let loss = |bytes: &[u8], rotation: Option<Rotation>| {
            let mut found = coded_values_of(&stored_tensor(bytes, Encoding::Q4_0, 10, cols));
            if let Some(rotation) = rotation {
                let map = InputMap::Rotated { scales: rotation.scales().into(), block: 64 };
                found.chunks_mut(cols).for_each(|row| map.pull_back(&mut row.to_vec(), row));
            }
            let errors = Vec::from_iter(found.iter().zip(rows.as_flattened()).map(|(a, b)| a - b));
            let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
            let of = |x| errors.chunks(cols).map(|row| dot(row, x).powi(2)).sum::<f32>();
            unseen.chunks(192).map(of).sum::<f32>()
        };
        let plain = Vec::from_iter(rows.iter().flat_map(|it| quantize::q4_0(it, None).unwrap()));
        let (feedback, mut bytes) = (feedback(isa, cols, &seen).unwrap(), Vec::new());
        feedback.q4_0(&mut rows.clone(), &mut bytes).unwrap();
        loss(&bytes, feedback.rotation) / loss(&plain, None)
    }

    #[test]
    fn outputs_err_less_than_without_it_on_inputs_that_it_has_not_seen() {
        for isa in Isa::available() {
            for cols in [160, 192] {
                let share = loss_share(isa, cols, Random::normal);
                assert!(share < 0.4, "{share} at {cols} columns");
            }
        }
    }

    #[test]
    fn outsized_weights_do_less_harm_where_the_inputs_can_be_rotated() {
        let weight =
            |random: &mut Random| random.normal() + if random.below(100) == 0 { 20.0 } else { 0.0 };
        let [plain, rotated] = [160, 192].map(|cols| loss_share(Isa::SCALAR, cols, weight));
        assert!(rotated < 0.25 * plain, "{rotated} against {plain}");
    }

    #[test]
    fn inputs_that_are_not_finite_give_none() {
        for cols in [160, 192] {
            assert!(feedback(Isa::SCALAR, cols, &[0.0; 192]).is_some());
            assert!(feedback(Isa::SCALAR, cols, &[f32::INFINITY; 192]).is_none());
        }
    }
}
