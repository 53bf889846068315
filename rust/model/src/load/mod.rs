//! From a checkpoint to a model that is ready to run: pack the weights, lay them out, choose a head.

mod calibration;
pub mod placement;
mod weights;

use citric_checkpoint::Checkpoint;
use citric_pack::{CacheFile, Lookup, Progress};
use citric_pool::Team;

use self::placement::{LaidOut, Placement};
use crate::cache::Cache;
use crate::head::{self, ExactHead, SketchHead};
use crate::info::{Sizes, Verdict};
use crate::linear::Kernels;
use crate::profile::Profile;
use crate::transformer::{State, Transformer};
use crate::{Error, HeadChoice, Info, Model, Options};

pub use weights::packed_weights;

impl Model {
    pub fn load(
        checkpoint: &Checkpoint,
        options: &Options,
        team: &Team,
        progress: &Progress,
    ) -> Result<Self, Error> {
        let config = &options.config(checkpoint)?;
        let preview = Self::preview(checkpoint, options)?;
        let placement = Placement::choose(checkpoint, preview.weight_bytes, options)?;

        let weights = packed_weights(checkpoint, options, team, progress)?;
        let mut exact = ExactHead::new(weights.head.clone(), config, options, team)?;
        let LaidOut { weights, storage, head, unread_bytes } =
            placement::lay_out(weights, checkpoint, placement, options, team, progress)?;
        if let Some(head) = head {
            exact.use_laid_out(head);
        }
        let sizes = Sizes { matrices: storage.len(), unread: unread_bytes, head: exact.bytes() };
        let obstacle = options.reason_for_exact_head(config, exact.width(), exact.bytes())?;
        let mut model = Self {
            transformer: Transformer::new(config, weights, options.isa, team.threads()),
            storage,
            kernels: Kernels::new(options.isa, team.threads()),
            state: State::new(Cache::new(config, options.isa, options.cache_type(checkpoint))),
            exact,
            sketch: None,
            draft_head: None,
            info: preview,
            profile: Profile::default(),
        };

        let reason = match obstacle {
            Some(reason) => reason.to_owned(),
            None => model.try_sketch(checkpoint, options, team, progress)?,
        };
        if model.sketch.is_none() {
            model.exact.lay_out(team)?;
        }
        model.exact.release_file();
        let verdict = Verdict { sketch: model.sketch.is_some(), reason };
        model.info = Info::new(checkpoint, options, Some(sizes), verdict)?;
        model.info.is_mapped = placement == Placement::Mapped;
        Ok(model)
    }

    /// Finds or builds the sketch, and keeps it if it is wanted or pays. Returns how it checked.
    fn try_sketch(
        &mut self,
        checkpoint: &Checkpoint,
        options: &Options,
        team: &Team,
        progress: &Progress,
    ) -> Result<String, Error> {
        let Self { transformer, kernels, state, exact, info, .. } = self;
        // Calibration runs the model, so all that changes its arithmetic is in the name.
        let name = format!("{}-{}-{}-sketch", options.weights.name(), info.kv, info.isa);
        let file = CacheFile::of_blob(checkpoint, &options.cache_dir, &name, head::RECIPE);
        let stored = match file.find_blob(team, progress)? {
            Lookup::Found(stored) => stored,
            Lookup::Missing(claim) => {
                let model = (transformer, kernels, state);
                let states = head::sample_states(model, info, options, team, progress)?;
                claim.store_blob(&head::build_sketch(exact, states, team, progress)?, team)?
            }
        };
        let sketch = SketchHead::new(stored, exact, team)?;
        let is_wanted = options.head == HeadChoice::Sketch || options.sketch_candidates.is_some();
        let check = head::Check { cost: sketch.checked_cost() };
        self.sketch = (is_wanted || check.passed()).then_some(sketch);
        Ok(check.to_string())
    }

    /// What [`Self::info`] would say if a sketch passed its check, from the file's headers alone.
    pub fn preview(checkpoint: &Checkpoint, options: &Options) -> Result<Info, Error> {
        let summary = citric_pack::summarize(checkpoint, options.weights, options.isa)?;
        let (config, head) = (checkpoint.config(), summary.head_bytes as usize);
        let reason = options.reason_for_exact_head(config, config.hidden_size, head)?;
        let verdict = Verdict {
            sketch: reason.is_none(),
            reason: reason.unwrap_or("a sketch is built and checked at first load").to_owned(),
        };
        Info::new(checkpoint, options, None, verdict)
    }
}
