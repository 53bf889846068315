//! What the engine needs from a model.

use std::time::Duration;

use citric_model::Model;
pub use citric_model::{
    CacheGroup, Candidate, Isa, MAX_SHORTLIST_TOP_K, PAGE_TOKENS, PageId, Query, Span,
};
use citric_pool::Team;

use crate::Error;

/// The facts about a model that requests are checked and scheduled against.
#[derive(Clone, Debug)]
pub struct Shape {
    pub vocab_size: usize,
    pub context: usize,
    pub cache_groups: Vec<CacheGroup>,
    pub has_sketch: bool,
    pub isa: Isa,
}

/// A model as the engine sees it. The methods mirror those of [`Model`], and share its promise:
/// an output's bits do not depend on the other rows of its step.
pub trait Backend: Send {
    fn shape(&self) -> Shape;

    fn allocate_page(&mut self, group: usize) -> Result<PageId, Error>;
    fn release_page(&mut self, group: usize, page: PageId);

    /// Runs one ragged step. Its outputs are numbered from 0, in the order of the spans.
    fn forward(&mut self, team: &Team, spans: &[Span]);

    /// The exact head's logits, `[outputs.len(), vocab_size]`.
    fn logits(&mut self, team: &Team, outputs: &[usize]) -> Result<&mut [f32], Error>;

    /// For each query, the sketch's best tokens with their exact logits, by rising token id.
    fn shortlists(&mut self, team: &Team, queries: &[Query]) -> &mut [Vec<Candidate>];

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
            has_sketch: self.has_sketch(),
            isa: Isa::named(self.info().isa).expect("a model runs on this CPU"),
        }
    }

    fn allocate_page(&mut self, group: usize) -> Result<PageId, Error> {
        Ok(Model::allocate_page(self, group)?)
    }

    fn release_page(&mut self, group: usize, page: PageId) {
        Model::release_page(self, group, page);
    }

    fn forward(&mut self, team: &Team, spans: &[Span]) {
        Model::forward(self, team, spans);
    }

    fn logits(&mut self, team: &Team, outputs: &[usize]) -> Result<&mut [f32], Error> {
        Ok(Model::logits(self, team, outputs)?)
    }

    fn shortlists(&mut self, team: &Team, queries: &[Query]) -> &mut [Vec<Candidate>] {
        Model::shortlists(self, team, queries)
    }

    fn set_profiling(&mut self, enabled: bool) {
        Model::set_profiling(self, enabled);
    }

    fn take_profile(&mut self) -> Vec<(&'static str, Duration)> {
        Model::take_profile(self)
    }
}
