//! From a checkpoint to a model that is ready to run.

use citric_checkpoint::{Calibration, Checkpoint, Progress, Tensor, Weights};
use citric_pool::{Team, available_memory};

use crate::cache::Cache;
use crate::head::{self, ExactHead, SketchHead};
use crate::info::{Sizes, Verdict};
use crate::linear::matrix;
use crate::profile::Profile;
use crate::transformer::{State, Transformer};
use crate::{Error, HeadChoice, Info, Model, Options, calibration};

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

        let weights = weights(checkpoint, options, team, progress)?;
        let mut exact = ExactHead::new(weights.head.clone(), config, options, team)?;
        let (weights, mut kernels) = matrix::lay_out(weights, config, options, team, progress)?;
        let sizes = Sizes { matrices: kernels.bytes(), head: exact.bytes() };
        let mut transformer = Transformer::new(config, weights, options.isa, team.threads());
        let mut state = State::new(Cache::new(config, options.isa, options.cache_type(checkpoint)));

        let (sketch, reason) = match options.reason_for_exact_head(config, exact.width())? {
            Some(reason) => (None, reason.to_owned()),
            None => {
                // Calibration runs the model, so all that changes its arithmetic is in the name.
                let name =
                    format!("{}-{}-{}-sketch", options.weights.name(), preview.kv, preview.isa);
                let build = || {
                    let model = (&mut transformer, &mut kernels, &mut state);
                    let states = head::sample_states(model, &preview, options, team, progress)?;
                    head::build_sketch(&mut exact, states, team, progress)
                };
                let stored = checkpoint.cached(
                    &options.cache_dir,
                    [&name, head::RECIPE],
                    team,
                    progress,
                    build,
                )?;
                let sketch = SketchHead::new(stored, &exact, team)?;
                let is_wanted =
                    options.head == HeadChoice::Sketch || options.sketch_candidates.is_some();
                let check = sketch.check();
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
        let summary = checkpoint.summary(options.weights);
        let head = summary.head_bytes as usize;
        let config = checkpoint.config();
        let reason = options.reason_for_exact_head(config, config.hidden_size)?;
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

/// The weights that `options` ask for, packed and calibrated if this is their first use.
pub fn weights(
    checkpoint: &Checkpoint,
    options: &Options,
    team: &Team,
    progress: &Progress,
) -> Result<Weights<Tensor>, Error> {
    let run = |draft| calibration::importance(draft, checkpoint.config(), options, team, progress);
    let calibration = Calibration { name: options.isa.name(), run: &run };
    checkpoint.weights(options.weights, Some(calibration), &options.cache_dir, team, progress)
}
