//! The weights that a load's options ask for.

use citric_checkpoint::{Checkpoint, Tensor, Weights};
use citric_pack::{Lookup, Progress, Request};
use citric_pool::Team;

use super::calibration;
use crate::error::Error;
use crate::options::Options;

/// Maps the weights from the cache. At their first load it rounds them, measures which inputs
/// matter by running the model on that rounding, and refines them.
pub fn packed_weights(
    checkpoint: &Checkpoint,
    options: &Options,
    team: &Team,
    progress: &Progress,
) -> Result<Weights<Tensor>, Error> {
    let request =
        Request { precision: options.weights, isa: options.isa, cache_dir: &options.cache_dir };
    let plan = match citric_pack::find_weights(checkpoint, &request, team, progress)? {
        Lookup::Found(weights) => return Ok(weights),
        Lookup::Missing(plan) => plan,
    };
    let mut packing = plan.round(team, progress)?;
    if packing.can_refine() {
        let importance = calibration::measure_importance(
            packing.weights()?,
            checkpoint,
            options,
            team,
            progress,
        )?;
        packing.refine(importance, options.isa, team, progress)?;
    }
    Ok(packing.finish(team)?)
}
