//! The steps by which a model's matrices get into the cache.

use std::collections::HashMap;
use std::path::Path;

use citric_checkpoint::raw::Entries;
use citric_checkpoint::{Checkpoint, Form, Role, Tensor, Weights};
use citric_kernels::Isa;
use citric_pool::Team;

use crate::cache::{CacheFile, Claim, Lookup, Writer};
use crate::error::Result;
use crate::matrix::{Guide, Job, Placed};
use crate::moments::Moments;
use crate::policy::{Policy, Precision};
use crate::progress::{Progress, report};

/// For the matrices that share an input, its moments over some text.
pub type Importance = HashMap<Vec<Role>, Moments>;

/// Which packing of a model is wanted, and where packings are kept.
pub struct Request<'a> {
    pub precision: Precision,
    /// The kernels that measure the importance, whose last bits differ from one set to another.
    pub isa: Isa,
    pub cache_dir: &'a Path,
}

/// The weights, if nothing needs packing or the cache has them. Except in [`Precision::F32`], the
/// head and every matrix then have a format.
pub fn find_weights(
    checkpoint: &Checkpoint,
    request: &Request,
    team: &Team,
    progress: &Progress,
) -> Result<Lookup<Weights<Tensor>, Plan>> {
    let sources = Sources::new(checkpoint, request.precision, team)?;
    if sources.jobs.is_empty() {
        return Ok(Lookup::Found(sources.weights));
    }
    let contents = format!("{}-{}", request.precision.name(), request.isa.name());
    let file = CacheFile::of_weights(checkpoint, request.cache_dir, &contents);
    Ok(match file.find(team, progress, |entries| sources.with_packed(entries))? {
        Lookup::Found(weights) => Lookup::Found(weights),
        Lookup::Missing(claim) => Lookup::Missing(Plan { sources, claim }),
    })
}

/// The weights in [`Precision::F32`], which needs no cache.
pub fn unrounded_weights(checkpoint: &Checkpoint, team: &Team) -> Result<Weights<Tensor>> {
    Ok(Sources::new(checkpoint, Precision::F32, team)?.weights)
}

/// A packing that is yet to be done. Other processes that want it wait until this is dropped.
pub struct Plan {
    sources: Sources,
    claim: Claim,
}

impl Plan {
    /// Rounds each matrix as if all its inputs mattered alike.
    pub fn round(self, team: &Team, progress: &Progress) -> Result<Packing> {
        let Self { sources, claim } = self;
        let mut writer = Writer::new(claim, sources.jobs.iter().flat_map(Job::longest_names))?;
        let total = sources.jobs.iter().map(|job| job.tensor.stored_bytes()).sum();
        let (mut done, mut refinable) = (0, HashMap::new());
        for job in &sources.jobs {
            let matrix = job.place(&mut writer, team)?;
            let on_bytes = |bytes| report(progress, "packing", done + bytes, total);
            matrix.write(&mut writer, None, team, on_bytes)?;
            done += matrix.source_bytes();
            if matrix.form == Form::Q4_0 {
                refinable.insert(job.role, matrix);
            }
        }
        report(progress, "packing", total, total)?;
        Ok(Packing { sources, writer, refinable })
    }
}

/// Rounded weights, in a cache file that is not finished.
pub struct Packing {
    sources: Sources,
    writer: Writer,
    /// The 4-bit matrices. Only their rounding heeds importance.
    refinable: HashMap<Role, Placed>,
}

impl Packing {
    pub fn can_refine(&self) -> bool {
        !self.refinable.is_empty()
    }

    /// The weights as they are now. Drop them before [`Self::refine`], which writes over them.
    pub fn weights(&self) -> Result<Weights<Tensor>> {
        self.writer.read_back(|entries| self.sources.with_packed(entries))
    }

    /// Rounds the 4-bit matrices again, so that their outputs change least.
    pub fn refine(
        &mut self,
        importance: Importance,
        isa: Isa,
        team: &Team,
        progress: &Progress,
    ) -> Result<()> {
        let matrices = |roles: &[Role]| {
            Vec::from_iter(roles.iter().filter_map(|role| self.refinable.get(role)))
        };
        let all = importance.keys().flat_map(|roles| matrices(roles));
        let (mut done, total) = (0, all.map(Placed::source_bytes).sum());
        for (roles, moments) in importance {
            let guide = Guide::new(isa, moments, team);
            for matrix in matrices(&roles) {
                let on_bytes = |bytes| report(progress, "refining", done + bytes, total);
                matrix.write(&mut self.writer, guide.as_ref(), team, on_bytes)?;
                done += matrix.source_bytes();
            }
        }
        report(progress, "refining", total, total)
    }

    /// Puts the file in the cache, and maps the weights from there.
    pub fn finish(self, team: &Team) -> Result<Weights<Tensor>> {
        self.writer.finish(team, |entries| self.sources.with_packed(entries))
    }
}

/// A model's weights as its files store them, and those of them that need packing.
struct Sources {
    weights: Weights<Tensor>,
    jobs: Vec<Job>,
}

impl Sources {
    fn new(checkpoint: &Checkpoint, precision: Precision, team: &Team) -> Result<Self> {
        checkpoint.verify(team)?;
        let (policy, mut jobs) = (Policy::new(checkpoint, precision), Vec::new());
        let weights = map_with_head(checkpoint.stored().clone(), |role, tensor| {
            let (tensor, is_master) = (tensor.survey(team)?, policy.is_master(role));
            match policy.target(role, &tensor) {
                Some(target) => jobs.push(Job { role, tensor: tensor.clone(), target, is_master }),
                None if is_master => return tensor.ternarized(team),
                None => {}
            }
            Ok(tensor)
        })?;
        Ok(Self { weights, jobs })
    }

    /// The weights with each job's result from a cache file, if the file has them all.
    fn with_packed(&self, mut entries: Entries) -> Option<Weights<Tensor>> {
        let last_map = &mut None;
        let packed =
            self.jobs.iter().map(|job| Some((job.role, job.read(&mut entries, last_map)?)));
        let mut packed: HashMap<Role, Tensor> = packed.collect::<Option<_>>()?;
        let replace = |role, stored| Ok::<_, ()>(packed.remove(&role).unwrap_or(stored));
        map_with_head(self.weights.clone(), replace).ok()
    }
}

fn map_with_head<E>(
    weights: Weights<Tensor>,
    mut convert: impl FnMut(Role, Tensor) -> Result<Tensor, E>,
) -> Result<Weights<Tensor>, E> {
    let weights = weights.try_map(&mut convert)?;
    Ok(Weights { head: convert(Role::Head, weights.head.clone())?, ..weights })
}
