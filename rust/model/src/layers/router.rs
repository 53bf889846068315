//! Which experts each row of a step passes, and with what weights.

use citric_checkpoint::{ExpertsConfig, Router, Scores};
use citric_kernels::Isa;

use crate::linear::Routes;
use crate::ops::Ops;
use crate::rows::Rows;

/// Under a sum of sigmoids, as in `transformers`.
const SIGMOID_EPS: f32 = 1e-6;

#[derive(Clone, Copy, Default)]
pub struct Choice {
    expert: usize,
    pub weight: f32,
    /// Where the expert's result for the row lies: see [`Routes`].
    pub slot: usize,
}

#[derive(Default)]
pub struct Routing {
    /// `[rows, experts]`
    pub logits: Rows,
    pub routes: Routes,
    /// `[rows, used]`, each row's in the order of the experts.
    choices: Vec<Choice>,
    used: usize,
}

impl Routing {
    /// Turns the logits into each row's choices, and groups those by expert.
    pub fn choose<M>(&mut self, ops: Ops, sizes: ExpertsConfig, router: &Router<M>) {
        let Self { logits, routes, choices, used } = self;
        let (isa, Router { choice_bias, scales, .. }) = (ops.math.isa, router);
        *used = sizes.used;
        choices.resize(logits.len() * sizes.used, Choice::default());
        ops.team.for_each_chunk(choices, sizes.used, |row, choices, _| {
            pick(sizes.scores, &logits[row], choice_bias.as_deref(), choices);
            weigh(isa, sizes, &logits[row], choices);
            if let Some(scales) = scales {
                choices.iter_mut().for_each(|choice| choice.weight *= scales[choice.expert]);
            }
        });

        routes.reserve(sizes.count, choices.iter().map(|choice| choice.expert));
        for (index, choice) in choices.iter_mut().enumerate() {
            choice.slot = routes.add(choice.expert, index / sizes.used);
        }
        ops.lap("routing");
    }

    pub fn choices(&self, row: usize) -> &[Choice] {
        &self.choices[row * self.used..][..self.used]
    }
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// Fills `best` with the experts that score highest. Of equals, the earlier wins.
fn pick(scores: Scores, logits: &[f32], bias: Option<&[f32]>, best: &mut [Choice]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let score = match scores {
            Scores::Softmax => logit,
            Scores::Sigmoid => sigmoid(logit) + bias.map_or(0.0, |bias| bias[expert]),
        };
        // `best` is kept in falling order of the scores, which stand in for the weights.
        let last = expert.min(best.len() - 1);
        if expert == last || score > best[last].weight {
            let place = best[..last].partition_point(|other| other.weight >= score);
            best.copy_within(place..last, place + 1);
            best[place] = Choice { expert, weight: score, slot: 0 };
        }
    }
    best.sort_unstable_by_key(|choice| choice.expert);
}

fn weigh(isa: Isa, sizes: ExpertsConfig, logits: &[f32], chosen: &mut [Choice]) {
    let log_total = isa.log_sum_exp(logits);
    for choice in chosen.iter_mut() {
        choice.weight = match sizes.scores {
            Scores::Softmax => (logits[choice.expert] - log_total).exp(),
            Scores::Sigmoid => sigmoid(logits[choice.expert]),
        };
    }
    let eps = if sizes.scores == Scores::Sigmoid { SIGMOID_EPS } else { 0.0 };
    let total = chosen.iter().map(|choice| choice.weight).sum::<f32>() + eps;
    let factor = if sizes.normalized { sizes.scale / total } else { sizes.scale };
    chosen.iter_mut().for_each(|choice| choice.weight *= factor);
}
