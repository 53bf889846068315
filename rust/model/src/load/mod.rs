//! From a checkpoint to a model that is ready to run: pack the weights, lay them out, choose a head.

mod calibration;
mod weights;

use citric_checkpoint::Checkpoint;
use citric_pack::{CacheFile, Lookup, Progress};
use citric_pool::{Team, available_memory};

use crate::cache::Cache;
use crate::head::{self, ExactHead, SketchHead};
use crate::info::{Sizes, Verdict};
use crate::linear::Kernels;
use crate::linear::matrix::{self, LaidOut};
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
        let config = checkpoint.config();
        let preview = Self::preview(checkpoint, options)?;
        let needed = preview.weight_bytes;
        if let Some(available) = available_memory().filter(|&available| available < needed) {
            return Err(Error::TooLarge { needed, available });
        }

        let weights = packed_weights(checkpoint, options, team, progress)?;
        let mut exact = ExactHead::new(weights.head.clone(), config, options, team)?;
        let LaidOut { weights, bytes } = matrix::lay_out(weights, config, options, team, progress)?;
        let mut kernels = Kernels::new(options.isa, team.threads());
        let sizes = Sizes { matrices: bytes, head: exact.bytes() };
        let mut transformer = Transformer::new(config, weights, options.isa, team.threads());
        let mut state = State::new(Cache::new(config, options.isa, options.cache_type(checkpoint)));

        let (sketch, reason) =
            match options.reason_for_exact_head(config, exact.width(), exact.bytes())? {
                Some(reason) => (None, reason.to_owned()),
                None => {
                    // Calibration runs the model, so all that changes its arithmetic is in the name.
                    let name =
                        format!("{}-{}-{}-sketch", options.weights.name(), preview.kv, preview.isa);
                    let file =
                        CacheFile::of_blob(checkpoint, &options.cache_dir, &name, head::RECIPE);
                    let stored = match file.find_blob(team, progress)? {
                        Lookup::Found(stored) => stored,
                        Lookup::Missing(claim) => {
                            let model = (&mut transformer, &mut kernels, &mut state);
                            let states =
                                head::sample_states(model, &preview, options, team, progress)?;
                            let built = head::build_sketch(&mut exact, states, team, progress)?;
                            claim.store_blob(&built, team)?
                        }
                    };
                    let sketch = SketchHead::new(stored, &exact, team)?;
                    let is_wanted =
                        options.head == HeadChoice::Sketch || options.sketch_candidates.is_some();
                    let check = head::Check { cost: sketch.checked_cost() };
                    ((is_wanted || check.passed()).then_some(sketch), check.to_string())
                }
            };
        if sketch.is_none() {
            exact.lay_out(team)?;
        }
        exact.release_file();

        let info =
            Info::new(checkpoint, options, sizes, Verdict { sketch: sketch.is_some(), reason })?;
        Ok(Self { transformer, kernels, state, exact, sketch, info, profile: Profile::default() })
    }

    /// What [`Self::info`] would say if a sketch passed its check, from the file's headers alone.
    pub fn preview(checkpoint: &Checkpoint, options: &Options) -> Result<Info, Error> {
        let summary = citric_pack::summarize(checkpoint, options.weights, options.isa)?;
        let head = summary.head_bytes as usize;
        let config = checkpoint.config();
        let reason = options.reason_for_exact_head(config, config.hidden_size, head)?;
        let verdict = Verdict {
            sketch: reason.is_none(),
            reason: reason.unwrap_or("a sketch is built and checked at first load").to_owned(),
        };
        Info::new(
            checkpoint,
            options,
            Sizes { matrices: summary.memory_bytes as usize - head, head },
            verdict,
        )
    }
}
