//! One config-driven transformer, its paged KV cache and its vocabulary head.
//!
//! A [`Model`] knows nothing of requests. It runs ragged steps over the pages that it is given, and
//! no bit of a result depends on the step's other rows or on the number of threads.

#![forbid(unsafe_code)]

mod batch;
mod cache;
mod check;
mod dense;
mod draft_head;
mod error;
mod head;
mod info;
mod layer_runner;
mod layers;
mod linear;
mod load;
mod ops;
mod options;
mod profile;
mod recurrent;
mod rows;
mod transformer;

use std::time::Duration;

pub use citric_checkpoint::Config;
pub use citric_kernels::Isa;
pub use citric_kernels::attention::PAGE_TOKENS;
pub use citric_kernels::delta::MAX_PENDING;
use citric_pack::Blob;
pub use citric_pack::{Precision, Progress};
use citric_pool::Team;

pub use batch::{PageId, Span};
pub use cache::CacheGroup;
pub use check::{MatrixCheck, check_matrices};
pub use dense::{ByteMatrix, transpose};
pub use draft_head::DraftHeadShape;
pub use error::Error;
pub use head::{Candidate, Costs, Rescorer};
pub use info::{ExpertReads, Info};
pub use layer_runner::{LayerRunner, Multiply, Product, Stream};
pub use options::{HeadChoice, KvChoice, Options, StorageChoice};

use draft_head::DraftHead;
use head::{ExactHead, SketchHead};
use linear::{Kernels, Matrix, Storage};
use profile::Profile;
use transformer::{Pass, State, Transformer};

pub struct Model {
    transformer: Transformer<Matrix>,
    /// All of its matrices' bytes.
    storage: Storage,
    kernels: Kernels,
    state: State,
    exact: ExactHead,
    sketch: Option<SketchHead<Blob>>,
    draft_head: Option<DraftHead>,
    info: Info,
    profile: Profile,
}

impl Model {
    pub fn config(&self) -> &Config {
        &self.transformer.config
    }

    pub fn info(&self) -> &Info {
        &self.info
    }

    pub fn cache_groups(&self) -> &[CacheGroup] {
        self.state.cache.groups()
    }

    /// The bytes of a sequence's recurrent state, or 0 if no layer has one.
    pub fn state_bytes(&self) -> usize {
        self.state.cache.state_bytes()
    }

    /// Makes `to` a recurrent state that can go on from where `from` can.
    pub fn copy_state(&mut self, from: PageId, to: PageId) {
        self.state.cache.copy_state(from, to);
    }

    /// A page of arbitrary contents. Those of the group after the last are recurrent states.
    pub fn allocate_page(&mut self, group: usize) -> Result<PageId, Error> {
        self.state.cache.allocate(group)
    }

    pub fn release_page(&mut self, group: usize, page: PageId) {
        self.state.cache.release(group, page);
    }

    /// Runs one step, and writes its keys and values to the spans' pages. The outputs are numbered
    /// from 0 in the order of the spans, and last until the next step.
    pub fn forward(&mut self, team: &Team, spans: &[Span]) -> Result<(), Error> {
        self.storage.check()?;
        let mut pass = Pass { team, products: &mut self.kernels, profile: &self.profile };
        let widened = self.draft_head.as_ref().map(|head| head.widen(spans));
        let Ok(()) = self.transformer.forward(
            &mut pass,
            &mut self.state,
            widened.as_deref().unwrap_or(spans),
        );
        if let Some(head) = &mut self.draft_head {
            head.note_states(spans, &mut self.state.x);
        }
        self.storage.check()
    }

    /// What the final norm made of an output.
    pub fn hidden_state(&self, output: usize) -> &[f32] {
        &self.state.x[output]
    }

    /// The exact head's logits, `[outputs.len(), vocab_size]`.
    pub fn logits(&mut self, team: &Team, outputs: &[usize]) -> Result<&mut [f32], Error> {
        self.profile.start(team);
        let logits = self.exact.logits(team, &self.state.x, outputs)?;
        self.profile.lap(team, "exact head");
        self.storage.check().map(|()| logits)
    }

    /// Whether [`Self::logits`] can begin at once. Beside a sketch, it first lays the head out.
    pub fn exact_head_is_ready(&self) -> bool {
        self.exact.is_laid_out()
    }

    /// Spends about a millisecond on laying out the exact head.
    pub fn prepare_exact_head(&mut self, team: &Team) -> Result<(), Error> {
        self.exact.lay_out_slice(team)
    }

    /// `None` if the model has no sketch.
    pub fn sketch_costs(&self) -> Option<Costs> {
        self.sketch.as_ref().map(SketchHead::costs)
    }

    /// For each of `outputs`, an upper bound on every logit; and the means to tighten them.
    ///
    /// # Panics
    /// If the model has no sketch.
    pub fn scan(&mut self, team: &Team, outputs: &[usize]) -> (Vec<&mut [f32]>, Rescorer<'_>) {
        let sketch = self.sketch.as_mut().expect("the model has a sketch");
        self.profile.start(team);
        let scan = sketch.scan(team, &mut self.exact, &self.state.x, outputs);
        self.profile.lap(team, "sketch: scan");
        scan
    }

    pub fn set_profiling(&mut self, enabled: bool) {
        self.profile = Profile::new(enabled);
    }

    /// Time by phase since the last call.
    pub fn take_profile(&mut self) -> Vec<(&'static str, Duration)> {
        self.profile.take()
    }
}
