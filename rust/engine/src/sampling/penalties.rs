//! Penalties and biases, as a short list of changes to a row of logits.

use std::collections::BTreeMap;

use crate::Params;

/// What happens to one token's logit.
#[derive(Clone, Copy)]
pub(crate) struct Adjustment {
    pub token: u32,
    /// How often the repetition penalty applies.
    repeats: u32,
    /// Occurrences in the output.
    count: u32,
    bias: f32,
}

impl Adjustment {
    fn none(token: u32) -> Self {
        Self { token, repeats: 0, count: 0, bias: 0.0 }
    }

    pub(super) fn apply(&self, mut logit: f32, params: &Params) -> f32 {
        // A broken logit stays as it is, to be found and reported.
        if !logit.is_finite() {
            return logit;
        }
        for _ in 0..self.repeats {
            logit = if logit > 0.0 {
                logit / params.repetition_penalty
            } else {
                logit * params.repetition_penalty
            };
        }
        let finite = |x: f32| x.clamp(f32::MIN, f32::MAX);
        logit = finite(logit);
        if self.count > 0 {
            logit -= params.presence_penalty + params.frequency_penalty * self.count as f32;
        }
        (finite(logit) + self.bias).min(f32::MAX)
    }
}

/// The tokens that a request has seen, kept so that a step need not read its whole history.
#[derive(Default)]
pub(crate) struct Penalties {
    /// Occurrences in the output; 0 for a token of the prompt alone.
    seen: BTreeMap<u32, u32>,
    /// Leading tokens of the sequence that `seen` covers.
    covered: usize,
}

impl Penalties {
    pub fn new(params: &Params, prompt: &[u32]) -> Self {
        let mut seen = BTreeMap::new();
        if repeats_once(params) {
            seen.extend(prompt.iter().map(|&token| (token, 0)));
        }
        Self { seen, covered: prompt.len() }
    }

    /// Counts the next accepted token of the output.
    pub fn push(&mut self, params: &Params, token: u32) {
        if counts_output(params) {
            *self.seen.entry(token).or_default() += 1;
        }
        self.covered += 1;
    }

    /// The adjustments for the token after `history`, which may end in a draft. By rising id.
    pub fn adjustments(&self, params: &Params, history: &[u32]) -> Vec<Adjustment> {
        let once = repeats_once(params);
        let seen =
            |token, count| Adjustment { repeats: once.into(), count, ..Adjustment::none(token) };
        let mut all: Vec<_> = self.seen.iter().map(|(&token, &count)| seen(token, count)).collect();
        if counts_output(params) {
            all.extend(history[self.covered..].iter().map(|&token| seen(token, 1)));
        }
        if let Some(window) = params.repetition_window.filter(|_| params.repetition_penalty != 1.0)
        {
            all.extend(
                history
                    .iter()
                    .rev()
                    .take(window)
                    .map(|&token| Adjustment { repeats: 1, ..Adjustment::none(token) }),
            );
        }
        all.extend(
            params
                .logit_bias
                .iter()
                .map(|(&token, &bias)| Adjustment { bias, ..Adjustment::none(token) }),
        );

        all.sort_by_key(|adjustment| adjustment.token);
        all.dedup_by(|next, kept| {
            if next.token != kept.token {
                return false;
            }
            kept.repeats =
                if once { kept.repeats | next.repeats } else { kept.repeats + next.repeats };
            kept.count += next.count;
            kept.bias += next.bias;
            true
        });
        all
    }
}

fn repeats_once(params: &Params) -> bool {
    params.repetition_penalty != 1.0 && params.repetition_window.is_none()
}

fn counts_output(params: &Params) -> bool {
    repeats_once(params) || params.presence_penalty != 0.0 || params.frequency_penalty != 0.0
}
