//! Gives every matrix a format, packing into the cache those that were stored without one.

mod job;
mod quantize;
pub mod ternary;

use std::collections::HashMap;

use citric_formats::Format;
use citric_pool::Team;

use crate::cache::{Slot, Writer};
use crate::model::layout::{Layout, Projections};
use crate::read::source::Entries;
use crate::{Error, Progress, Projection, Result, Role, Tensor, Weights, report};
use job::Job;
pub use job::packed_bytes;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Quantised matrices keep their values. Floats become ternary if they are, or else 4-bit.
    #[default]
    Auto,
    /// As `Auto`, but matrices quantised to more than 4 bits are narrowed too.
    Q4,
    /// As `Auto`, but floats become 8-bit.
    Q8,
    /// Nothing is packed or rounded.
    F32,
}

impl Precision {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Q4 => "q4",
            Self::Q8 => "q8",
            Self::F32 => "f32",
        }
    }
}

/// Decides what becomes of each matrix.
#[derive(Clone, Copy)]
pub struct Policy {
    pub precision: Precision,
    pub masters: bool,
    sensitive_outputs: bool,
    /// The file is quantised, so any floats in it were left on purpose.
    quantized: bool,
}

impl Policy {
    pub fn new(precision: Precision, layout: &Layout, stored: &Weights<Tensor>) -> Self {
        Self {
            precision,
            masters: layout.projections == Projections::Masters,
            sensitive_outputs: layout.parts.sensitive_outputs,
            quantized: stored.matrices().iter().any(|(_, tensor)| !tensor.encoding().is_float()),
        }
    }

    /// The format to pack a matrix in unless it proves ternary, or `None` to use it as it is.
    pub fn target(self, role: Role, tensor: &Tensor) -> Option<Format> {
        let is_output = role == Role::PerLayerInputs
            || matches!(role.projection(), Some(Projection::Down | Projection::PerLayerOutput));
        let sensitive = role == Role::Head || self.sensitive_outputs && is_output;
        let narrow = !sensitive
            && match self.precision {
                Precision::Auto => !self.quantized,
                Precision::Q4 => true,
                Precision::Q8 | Precision::F32 => false,
            };
        match tensor.format() {
            _ if self.precision == Precision::F32 => None,
            Some(format) if narrow && format.max_code() > Format::Q4.max_code() => Some(Format::Q4),
            Some(_) => None,
            None => Some(if narrow { Format::Q4 } else { Format::Q8 }),
        }
    }
}

/// For each matrix, the sum of squares of each input.
pub type Importance = HashMap<Role, Vec<f32>>;

/// A way to learn which columns matter most.
pub struct Calibration<'a, E> {
    /// Tells apart the ways that give different results. It goes into a file name.
    pub name: &'a str,
    pub run: &'a dyn Fn(Weights<Tensor>) -> Result<Importance, E>,
}

pub fn prepare<E: From<Error>>(
    stored: Weights<Tensor>,
    policy: Policy,
    calibration: Option<Calibration<E>>,
    slot: &Slot,
    team: &Team,
    progress: &Progress,
) -> Result<Weights<Tensor>, E> {
    let mut jobs = Vec::new();
    let weights = map_with_head(stored, |role, tensor| {
        let tensor = tensor.survey(team)?;
        match policy.target(role, &tensor) {
            Some(target) => jobs.push(Job { role, tensor: tensor.clone(), target }),
            None if policy.masters && role != Role::Head => return tensor.ternarized(team),
            None => {}
        }
        Ok(tensor)
    })?;
    if jobs.is_empty() {
        return Ok(weights);
    }
    let names: Vec<_> =
        jobs.iter().flat_map(|job| ["trit5", "scales"].map(|end| job.name(end))).collect();
    let read = |mut entries: Entries| -> Option<HashMap<Role, Tensor>> {
        jobs.iter().map(|job| Some((job.role, job.read(&mut entries)?))).collect()
    };
    let with = |mut packed: HashMap<Role, Tensor>| {
        map_with_head(weights.clone(), |role, tensor| Ok(packed.remove(&role).unwrap_or(tensor)))
    };
    let write = |writer: &mut Writer| -> Result<(), E> {
        let (mut done, total) = (0, jobs.iter().map(|job| job.tensor.stored_bytes()).sum());
        let mut drafts = Vec::new();
        for job in &jobs {
            let room = job.declare(writer, policy, team)?;
            room.fill(writer, None, team, |bytes| {
                report(progress, "packing", done + bytes, total)
            })?;
            done += room.source_bytes();
            drafts.extend((room.format == Format::Q4).then_some((&job.role, room)));
        }
        report(progress, "packing", total, total)?;

        // The model runs on its first rounding, to show which inputs the second should favour.
        let Some(calibration) = calibration.filter(|_| !drafts.is_empty()) else { return Ok(()) };
        let draft = read(writer.written()?).ok_or_else(|| writer.unreadable())?;
        let importance = (calibration.run)(with(draft)?)?;
        let (mut done, total) = (0, drafts.iter().map(|(_, room)| room.source_bytes()).sum());
        for (role, room) in drafts {
            let importance = importance.get(role).map(Vec::as_slice);
            room.fill(writer, importance, team, |bytes| {
                report(progress, "refining", done + bytes, total)
            })?;
            done += room.source_bytes();
        }
        Ok(report(progress, "refining", total, total)?)
    };
    Ok(with(slot.get_or_build(&names, Some(team), progress, read, write)?)?)
}

fn map_with_head(
    weights: Weights<Tensor>,
    mut f: impl FnMut(Role, Tensor) -> Result<Tensor>,
) -> Result<Weights<Tensor>> {
    let weights = weights.try_map(&mut f)?;
    Ok(Weights { head: f(Role::Head, weights.head.clone())?, ..weights })
}
