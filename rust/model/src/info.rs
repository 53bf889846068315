//! The facts that a model reports about itself.

use citric_checkpoint::Checkpoint;
use citric_kernels::attention::CacheType;
use serde::Serialize;

use crate::head::SketchHead;
use crate::{Error, Options};

/// About what English text needs.
const TYPICAL_REFINED_ROWS: usize = 1024;

#[derive(Clone, Debug, Serialize)]
pub struct Info {
    pub architecture: String,
    pub vocab_size: usize,
    pub context: usize,
    pub isa: &'static str,
    /// `"sketch"` or `"exact"`.
    pub head: &'static str,
    pub head_reason: String,
    #[serde(skip)]
    pub sketch_candidates: Option<usize>,
    pub kv: &'static str,
    /// Of the decoder's matrices as a file stores them, scales included.
    pub bits_per_weight: f64,
    /// Weights and head that one decode step reads.
    pub bytes_per_token: u64,
    /// The matrices, the exact head and the sketch, as laid out in memory.
    pub weight_bytes: u64,
    pub parameters: u64,
    /// Weights in the decoder's matrices: the multiply-adds of one token, without the head.
    pub matrix_weights: u64,
}

/// Bytes in memory.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub matrices: usize,
    pub head: usize,
}

/// Which head serves, and why.
pub(crate) struct Verdict {
    pub sketch: bool,
    pub reason: String,
}

impl Info {
    pub(crate) fn new(
        checkpoint: &Checkpoint,
        options: &Options,
        sizes: Sizes,
        head: Verdict,
    ) -> Result<Self, Error> {
        let (config, matrices) = (checkpoint.config(), checkpoint.matrices());
        let summary = citric_pack::summarize(checkpoint, options.weights, options.isa)?;
        let (sketch_bytes, head_bytes_read) = match head.sketch {
            true => {
                let [scan, record] = SketchHead::bytes(config.vocab_size, config.hidden_size);
                let refined = options.sketch_candidates.unwrap_or(TYPICAL_REFINED_ROWS);
                (scan + record * config.vocab_size, scan + record * refined.min(config.vocab_size))
            }
            false => (0, sizes.head),
        };
        Ok(Self {
            architecture: config.architecture.clone(),
            vocab_size: config.vocab_size,
            context: options.context(config)?,
            isa: options.isa.name(),
            head: if head.sketch { "sketch" } else { "exact" },
            head_reason: head.reason,
            sketch_candidates: options.sketch_candidates,
            kv: match options.cache_type(checkpoint) {
                CacheType::F32 => "f32",
                CacheType::F16 => "f16",
                CacheType::Int8 => "int8",
            },
            bits_per_weight: summary.bits_per_weight,
            bytes_per_token: (sizes.matrices + head_bytes_read) as u64,
            weight_bytes: (sizes.matrices + sizes.head + sketch_bytes) as u64,
            parameters: summary.parameters,
            matrix_weights: matrices.iter().map(|(_, it)| (it.rows() * it.cols()) as u64).sum(),
        })
    }
}
