//! Where a model's matrices are laid out: in this process's memory, or in a cache file that it maps.

use std::convert::Infallible;
use std::ops::Range;

use citric_checkpoint::{Checkpoint, Projection, Role, Tensor, Weights};
use citric_kernels::matrix::Layout;
use citric_pack::{BlobWriter, CacheFile, Claim, Lookup, Progress, report};
use citric_pool::{HugeBuffer, Team, available_memory, platform};

use crate::error::megabytes;
use crate::linear::{InputForm, Matrix, Storage, matrix};
use crate::{Error, Options, StorageChoice};

/// Each matrix starts on one, so that no vector load straddles two.
const CACHE_LINE: usize = 64;

/// Raise this when the kernels order a matrix's bytes in another way.
const LAYOUT_VERSION: u32 = 1;

/// A smaller model is laid out in about a second, which is not worth a second copy on disk.
const LEAST_MAPPED_BYTES: u64 = 2 << 30;

/// A model that fits in memory is mapped only if the free disk would hold it this many times.
const DISK_MARGIN: u64 = 4;

/// The weights may take this many tenths of the free memory. The KV cache needs the rest.
const USABLE_TENTHS: u64 = 9;

/// The file's pages are let go once this many bytes of them have been laid out.
const RELEASE_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    Memory,
    Mapped,
    /// Mapped from a file that is not kept.
    Temporary,
}

impl Placement {
    /// For weights of `needed` bytes.
    pub fn choose(checkpoint: &Checkpoint, needed: u64, options: &Options) -> Result<Self, Error> {
        let folder = &options.cache_dir;
        // The free disk, if the file is yet to be written and that is less than `wanted`.
        let lacks_disk = |wanted: u64| {
            let is_written = Self::Mapped.cache_file(checkpoint, options, 0).exists();
            platform::free_disk(folder).filter(|&free| free < wanted && !is_written)
        };
        match (options.storage, short_of(needed)) {
            (StorageChoice::Memory, Some(available)) if available < needed => {
                Err(Error::TooLarge { needed, available })
            }
            (StorageChoice::Memory, _) => Ok(Self::Memory),
            (StorageChoice::Auto, None) => {
                // On small pages, streaming the weights can lose a third of the read rate.
                let is_as_fast = needed >= LEAST_MAPPED_BYTES
                    && lacks_disk(DISK_MARGIN * needed).is_none()
                    && platform::maps_huge_pages(folder);
                Ok(if is_as_fast { Self::Mapped } else { Self::Memory })
            }
            (_, shortfall) => {
                if let Some(free) = lacks_disk(needed) {
                    return Err(Error::NoDisk { needed, free, folder: folder.clone() });
                }
                if let Some(available) = shortfall {
                    let [needed, available] = [needed, available].map(megabytes);
                    (options.note)(&format!(
                        "the model needs {needed} of memory and {available} is free, \
                         so it is read from disk as it runs, which is slower"
                    ));
                }
                Ok(Self::Mapped)
            }
        }
    }

    fn cache_file(self, checkpoint: &Checkpoint, options: &Options, bytes: usize) -> CacheFile {
        let purpose = if self == Self::Temporary { "calibration" } else { "mapped" };
        let name = format!("{}-{}-{purpose}", options.weights.name(), options.isa.name());
        let recipe = format!("{name}-{}-{LAYOUT_VERSION}-{bytes}", env!("CARGO_PKG_VERSION"));
        CacheFile::of_blob(checkpoint, &options.cache_dir, &name, &recipe).required()
    }

    /// For weights that are about to change.
    pub fn for_one_run(checkpoint: &Checkpoint, options: &Options) -> Result<Self, Error> {
        let needed = citric_pack::summarize(checkpoint, options.weights, options.isa)?.memory_bytes;
        Ok(short_of(needed).map_or(Self::Memory, |_| Self::Temporary))
    }
}

/// The free memory, if it is too little for weights of `needed` bytes.
fn short_of(needed: u64) -> Option<u64> {
    available_memory().filter(|available| available / 10 * USABLE_TENTHS < needed)
}

/// The decoder's matrices, ready to be multiplied.
pub struct LaidOut {
    pub weights: Weights<Matrix>,
    /// All of their bytes.
    pub storage: Storage,
    /// A mapped file holds the exact head too.
    pub head: Option<Storage>,
    /// The bytes of the experts that a token does not read, on average.
    pub unread_bytes: usize,
}

/// Matrices side by side.
#[derive(Default)]
struct Plan {
    matrices: Vec<(Tensor, Layout, Range<usize>)>,
    /// For each, the matrices whose strips are shared out in one phase with its own.
    products: Vec<Range<usize>>,
    bytes: usize,
}

/// Places the matrices in the order in which a token meets them.
pub fn lay_out(
    weights: Weights<Tensor>,
    checkpoint: &Checkpoint,
    placement: Placement,
    options: &Options,
    team: &Team,
    progress: &Progress,
) -> Result<LaidOut, Error> {
    let (config, mut plan, mut unread) = (checkpoint.config(), Plan::default(), 0.0);
    let placed = weights.try_map(|role, tensor| {
        let layout = matrix::layout_of(&tensor, options)?;
        let form = InputForm::new(layout.format(), tensor.input_map(), options.rounding(config));
        unread += (1.0 - config.share_of_tokens(role)) * layout.bytes() as f64;
        Ok::<_, Error>((layout, form, plan.add(role, tensor, layout)))
    })?;
    let decoder = 0..plan.bytes;

    let (storage, head) = if placement == Placement::Memory {
        (plan.fill_memory(team, progress)?, None)
    } else {
        let head =
            plan.add(Role::Head, placed.head.clone(), matrix::layout_of(&placed.head, options)?);
        let is_kept = placement == Placement::Mapped;
        let file = placement.cache_file(checkpoint, options, plan.bytes);
        let blob = match file.find_blob(team, progress)? {
            Lookup::Found(blob) => blob,
            Lookup::Missing(claim) => {
                let writer = plan.fill_file(claim, options, team, progress)?;
                if is_kept { writer.finish(team)? } else { writer.for_this_process()? }
            }
        };
        // Otherwise an expert that sleeps for a while may have to be read from disk again.
        if short_of(blob.len() as u64).is_none() {
            blob.hold_in_memory();
        }
        let storage = Storage::mapped(blob);
        (storage.slice(decoder), Some(storage.slice(head)))
    };
    let Ok(weights) = placed.try_map(|role, (layout, input_form, range)| {
        Ok::<_, Infallible>(Matrix { role, layout, input_form, storage: storage.slice(range) })
    });
    Ok(LaidOut { weights, storage, head, unread_bytes: unread.round() as usize })
}

impl Plan {
    fn add(&mut self, role: Role, tensor: Tensor, layout: Layout) -> Range<usize> {
        use Projection::{DeltaGate, HeadGates, Key, Value};
        let index = self.matrices.len();
        let joins = matches!(role.projection(), Some(Key | Value | HeadGates | DeltaGate));
        let first = if joins { self.products[index - 1].start } else { index };
        self.products.truncate(first);
        self.products.resize(index + 1, first..index + 1);

        let range = self.bytes..self.bytes + layout.bytes();
        self.bytes = range.end.next_multiple_of(CACHE_LINE);
        self.matrices.push((tensor, layout, range.clone()));
        range
    }

    /// The worker whose share of a step's work has the byte at `offset`.
    fn reader(&self, offset: usize, team: &Team) -> usize {
        let index = self.matrices.partition_point(|(.., range)| range.start <= offset) - 1;
        let (_, layout, range) = &self.matrices[index];
        let product = self.products[index].clone();
        let strips = |matrices: Range<usize>| -> usize {
            self.matrices[matrices].iter().map(|(_, layout, _)| layout.strips()).sum()
        };
        let strip = matrix::strip_at(*layout, offset - range.start);
        team.owner(strips(product.start..index) + strip, strips(product))
    }

    fn fill_memory(&self, team: &Team, progress: &Progress) -> Result<Storage, Error> {
        let mut buffer = HugeBuffer::resident(self.bytes, team, |at| self.reader(at, team))?;
        self.for_each("Loading", progress, |tensor, layout, range| {
            matrix::pack(tensor, layout, &mut buffer[range], team)
        })?;
        Ok(Storage::anonymous(buffer))
    }

    fn fill_file(
        &self,
        claim: Claim,
        options: &Options,
        team: &Team,
        progress: &Progress,
    ) -> Result<BlobWriter, Error> {
        let (size, place) = (megabytes(self.bytes as u64), options.cache_dir.display());
        (options.note)(&format!(
            "writing {size} of laid-out weights to {place}, to be mapped from there"
        ));
        let mut writer = claim.start_blob(self.bytes)?;
        self.for_each("Laying out", progress, |tensor, layout, range| {
            let bytes = writer.extend(range.len().next_multiple_of(CACHE_LINE))?;
            matrix::pack(tensor, layout, &mut bytes[..range.len()], team)
        })?;
        Ok(writer)
    }

    /// Calls `pack` for each matrix, and lets go of the file's pages behind it.
    fn for_each(
        &self,
        stage: &str,
        progress: &Progress,
        mut pack: impl FnMut(&Tensor, Layout, Range<usize>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // Letting go of each small expert would take its neighbours' pages with it.
        let runs =
            self.matrices.chunk_by(|a, b| a.2.start / RELEASE_BYTES == b.2.start / RELEASE_BYTES);
        for run in runs {
            report(progress, stage, run[0].2.start, self.bytes)?;
            for (tensor, layout, range) in run {
                pack(tensor, *layout, range.clone())?;
            }
            run.iter().for_each(|(tensor, ..)| tensor.release());
        }
        Ok(report(progress, stage, self.bytes, self.bytes)?)
    }
}
