//! What the engine needs from a model.

use std::time::Duration;

use citric_model::Model;
pub use citric_model::{
    CacheGroup, Candidate, Costs, DraftHeadShape, ExpertReads, Isa, MAX_PENDING, PAGE_TOKENS,
    PageId, Span,
};
use citric_pool::Team;

use crate::Error;

/// The facts about a model that requests are checked and scheduled against.
#[derive(Clone, Debug)]
pub struct Shape {
    pub vocab_size: usize,
    pub context: usize,
    pub cache_groups: Vec<CacheGroup>,
    /// Of a sequence's recurrent state, or 0 if the model has none.
    pub state_bytes: usize,
    pub sketch: Option<Sketch>,
    pub draft_head: Option<DraftHeadShape>,
    /// What a step of one row reads.
    pub bytes_per_token: u64,
    pub experts: ExpertReads,
    /// Tokens that are never sampled.
    pub suppressed_tokens: Vec<u32>,
    pub isa: Isa,
}

#[derive(Clone, Copy, Debug)]
pub struct Sketch {
    pub costs: Costs,
    /// A fixed number of tokens to take from the scan, in place of all that could win.
    pub shortlist: Option<usize>,
}

/// The stages after a scan. `row` counts that scan's outputs.
pub trait Rescorer: Sync {
    /// Sets each candidate's logit to a tight upper bound.
    fn refine(&self, row: usize, candidates: &mut [Candidate]);

    /// Sets each candidate's logit to that of the exact head.
    fn rescore(&self, row: usize, candidates: &mut [Candidate], worker: usize);
}

/// For each output an upper bound on every logit, and the means to tighten them.
pub type Scan<'a> = (Vec<&'a mut [f32]>, Box<dyn Rescorer + 'a>);

/// A model as the engine sees it. The methods mirror those of [`Model`], and share its promise:
/// an output's bits do not depend on the other rows of its step.
pub trait Backend: Send {
    fn shape(&self) -> Shape;

    /// The pages of the group after the last are recurrent states.
    fn allocate_page(&mut self, group: usize) -> Result<PageId, Error>;
    fn release_page(&mut self, group: usize, page: PageId);
    fn copy_state(&mut self, from: PageId, to: PageId);

    /// Runs one ragged step. Its outputs are numbered from 0, in the order of the spans.
    fn forward(&mut self, team: &Team, spans: &[Span]) -> Result<(), Error>;

    /// What the final norm made of an output.
    fn hidden_state(&self, output: usize) -> &[f32];

    /// The exact head's logits, `[outputs.len(), vocab_size]`.
    fn logits(&mut self, team: &Team, outputs: &[usize]) -> Result<&mut [f32], Error>;

    /// Whether `logits` can begin at once.
    fn exact_head_is_ready(&self) -> bool;

    /// Spends about a millisecond on making it so.
    fn prepare_exact_head(&mut self, team: &Team) -> Result<(), Error>;

    /// One pass over the sketch.
    fn scan(&mut self, team: &Team, outputs: &[usize]) -> Scan<'_>;

    /// The model itself, if its shape has a draft head.
    fn with_draft_head(&mut self) -> Option<&mut Model> {
        None
    }

    fn set_profiling(&mut self, _enabled: bool) {}

    fn take_profile(&mut self) -> Vec<(&'static str, Duration)> {
        Vec::new()
    }
}

impl Backend for Model {
    fn shape(&self) -> Shape {
        Shape {
            vocab_size: self.info().vocab_size,
            context: self.info().context,
            cache_groups: self.cache_groups().to_vec(),
            state_bytes: self.state_bytes(),
            sketch: self
                .sketch_costs()
                .map(|costs| Sketch { costs, shortlist: self.info().sketch_candidates }),
            draft_head: self.draft_head_shape(),
            bytes_per_token: self.info().bytes_per_token,
            experts: self.info().experts,
            suppressed_tokens: self.config().suppressed_tokens.clone(),
            isa: Isa::named(self.info().isa).expect("a model runs on this CPU"),
        }
    }

    fn allocate_page(&mut self, group: usize) -> Result<PageId, Error> {
        Ok(Model::allocate_page(self, group)?)
    }

    fn release_page(&mut self, group: usize, page: PageId) {
        Model::release_page(self, group, page);
    }

    fn copy_state(&mut self, from: PageId, to: PageId) {
        Model::copy_state(self, from, to);
    }

    fn forward(&mut self, team: &Team, spans: &[Span]) -> Result<(), Error> {
        Ok(Model::forward(self, team, spans)?)
    }

    fn hidden_state(&self, output: usize) -> &[f32] {
        Model::hidden_state(self, output)
    }

    fn logits(&mut self, team: &Team, outputs: &[usize]) -> Result<&mut [f32], Error> {
        Ok(Model::logits(self, team, outputs)?)
    }

    fn exact_head_is_ready(&self) -> bool {
        Model::exact_head_is_ready(self)
    }

    fn prepare_exact_head(&mut self, team: &Team) -> Result<(), Error> {
        Ok(Model::prepare_exact_head(self, team)?)
    }

    fn scan(&mut self, team: &Team, outputs: &[usize]) -> Scan<'_> {
        let (bounds, rescorer) = Model::scan(self, team, outputs);
        (bounds, Box::new(rescorer))
    }

    fn with_draft_head(&mut self) -> Option<&mut Model> {
        self.draft_head_shape().map(|_| self)
    }

    fn set_profiling(&mut self, enabled: bool) {
        Model::set_profiling(self, enabled);
    }

    fn take_profile(&mut self) -> Vec<(&'static str, Duration)> {
        Model::take_profile(self)
    }
}

impl Rescorer for citric_model::Rescorer<'_> {
    fn refine(&self, row: usize, candidates: &mut [Candidate]) {
        Self::refine(self, row, candidates);
    }

    fn rescore(&self, row: usize, candidates: &mut [Candidate], worker: usize) {
        Self::rescore(self, row, candidates, worker);
    }
}
