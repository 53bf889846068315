//! Layers that guess further tokens from the model's own final states: Qwen3.5's multi-token head,
//! and Gemma 4's assistant.
//!
//! A head's row at position `p` joins the state at `p` to the token that it chose, and predicts the
//! token after that. The head has no memory of its own: it reads the pages of the model's cache,
//! where a multi-token head's layer has a place like any other.

mod clusters;
mod load;

use citric_checkpoint::Bridge;
use citric_pool::Team;

use crate::batch::{Batch, Span};
use crate::head::ExactHead;
use crate::linear::{Input, Matrix, Products};
use crate::ops::Ops;
use crate::profile::Profile;
use crate::rows::Rows;
use crate::transformer::{Pass, Transformer};
use crate::{Error, Model};

/// What the engine needs to know of a draft head.
#[derive(Clone, Copy, Debug)]
pub struct DraftHeadShape {
    /// The width of a state.
    pub width: usize,
    /// Whether it keeps keys and values, and so must see every position. Otherwise it is an assistant.
    pub has_cache: bool,
    /// What one guess reads.
    pub bytes_per_token: u64,
}

pub(crate) struct DraftHead {
    shape: DraftHeadShape,
    transformer: Transformer<Matrix>,
    bridge: Bridge<Matrix>,
    /// An assistant's, unless it has clusters.
    exact: Option<ExactHead>,
    /// The model's final state at each row of its last step.
    step_states: Rows,
    /// Each row's embedding and state, side by side.
    joined: Rows,
    /// An assistant's results.
    next_states: Rows,
    logits: Rows,
}

impl DraftHead {
    /// The spans that the model must run, so that the head gets the states that it needs.
    pub fn widen<'a>(&self, spans: &[Span<'a>]) -> Vec<Span<'a>> {
        let outputs =
            |span: &Span| if self.shape.has_cache { span.tokens.len() } else { span.outputs };
        spans.iter().map(|span| Span { outputs: outputs(span), ..*span }).collect()
    }

    /// Copies the states that the widened spans left in `x`, and cuts that to the outputs of `spans`.
    pub fn note_states(&mut self, spans: &[Span], x: &mut Rows) {
        let rows = spans.iter().map(|span| span.tokens.len()).sum();
        self.step_states.reshape(rows, self.shape.width);
        let (mut end, mut output_end, mut kept) = (0, 0, Vec::new());
        for (span, widened) in spans.iter().zip(self.widen(spans)) {
            (end, output_end) = (end + span.tokens.len(), output_end + widened.outputs);
            for back in 1..=widened.outputs {
                self.step_states[end - back].copy_from_slice(&x[output_end - back]);
            }
            kept.push(output_end - span.outputs..output_end);
        }
        x.keep(&kept);
    }
}

/// These panic unless [`Model::add_draft_head`] was called.
impl Model {
    /// The final state at each row of the last step, `[rows, width]`. For an assistant, only those
    /// of the outputs mean anything.
    pub fn step_states(&self) -> &[f32] {
        self.draft_head.as_ref().expect("there is a draft head").step_states.as_slice()
    }

    /// Runs the draft head on one of `states` for each token of the spans. Returns the outputs'
    /// states, from which to draft on. The outputs take the place of the last step's.
    ///
    /// An assistant's spans have one token, and the position of the last one that the model has run.
    pub fn forward_draft(&mut self, team: &Team, spans: &[Span], states: &[f32]) -> &[f32] {
        let Self { transformer: target, kernels, state, draft_head, .. } = self;
        let DraftHead { shape, transformer, bridge, joined, next_states, .. } =
            draft_head.as_mut().expect("there is a draft head");
        let (width, profile) = (shape.width, &Profile::default());
        let mut batch = Batch::new(spans.iter().copied());
        // RoPE counts from the token, which comes one after the state.
        batch.tokens.iter_mut().for_each(|token| token.position += 1);

        let (math, table, scale) =
            (&transformer.math, &target.weights.embedding, target.config.embedding_scale);
        let norms = [&bridge.embedding_norm, &bridge.state_norm].map(Option::as_ref);
        joined.reshape(batch.len(), 2 * width).update(team, |row, joined, _| {
            let (embedding, state) = joined.split_at_mut(width);
            table.read_floats(batch.tokens[row].id as usize, embedding);
            math.isa.scale(embedding, scale);
            state.copy_from_slice(&states[row * width..][..width]);
            math.norm(embedding, norms[0]);
            math.norm(state, norms[1]);
        });
        let ops = Ops { team, math, profile };
        let Ok(()) = kernels.project(ops, Input::plain(joined), &[&bridge.input], &mut state.x);

        let mut pass = Pass { team, products: &mut *kernels, profile };
        let Ok(()) = transformer.run_layers(&mut pass, state, &mut batch);
        let Some(output) = &bridge.output else { return state.x.as_slice() };
        let ops = Ops { team, math: &transformer.math, profile };
        let Ok(()) = kernels.project(ops, Input::plain(&state.x), &[output], next_states);
        next_states.as_slice()
    }

    /// The logits of all outputs of [`Self::forward_draft`]. A multi-token head's can also be found
    /// by [`Self::scan`].
    pub fn draft_logits(&mut self, team: &Team) -> Result<&mut [f32], Error> {
        let DraftHead { transformer, bridge, exact, logits, .. } =
            self.draft_head.as_mut().expect("there is a draft head");
        let x = &self.state.x;
        let Some(clusters) = &bridge.clusters else {
            let head = exact.as_mut().unwrap_or(&mut self.exact);
            return head.logits(team, x, &Vec::from_iter(0..x.len()));
        };
        let head = &transformer.weights.head;
        logits.reshape(x.len(), head.rows());
        for row in 0..x.len() {
            clusters::score(team, transformer.math.isa, clusters, head, &x[row], &mut logits[row]);
        }
        Ok(logits.values())
    }

    /// The draft head's logits after `tokens`, and then after each of `draft`, one row after the
    /// other. It needs at least two tokens. This is what an oracle is compared with.
    pub fn trace_draft(
        &mut self,
        team: &Team,
        tokens: &[u32],
        draft: &[u32],
    ) -> Result<Vec<f32>, Error> {
        let shape = self.draft_head_shape().expect("there is a draft head");
        let pages = self.state.cache.allocate_for(tokens.len() + draft.len())?;
        let last = tokens.len() - 2;
        self.forward(team, &[pages.span(&tokens[..=last], 0, 1)])?;
        let first = if shape.has_cache { 0 } else { last };
        let mut states = self.step_states()[first * shape.width..].to_vec();
        let further = draft.chunks(1).enumerate().map(|(index, token)| {
            pages.span(token, if shape.has_cache { last + 1 + index } else { last }, 1)
        });
        let mut logits = Vec::new();
        for span in [pages.span(&tokens[first + 1..], first, 1)].into_iter().chain(further) {
            states = self.forward_draft(team, &[span], &states).to_vec();
            logits.extend_from_slice(self.draft_logits(team)?);
        }
        self.state.cache.clear();
        Ok(logits)
    }
}
