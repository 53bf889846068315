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
    pub hidden_size: usize,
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
    /// Whether they are mapped from a cache file.
    #[serde(rename = "mapped")]
    pub is_mapped: bool,
    pub parameters: u64,
    /// The multiply-adds of one token, without the head.
    pub matrix_weights: u64,
    #[serde(skip)]
    pub experts: ExpertReads,
}

/// How experts make the bytes that a step reads grow with its rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertReads {
    /// Their share of the bytes of a step with one row.
    pub share: f32,
    /// The share of them that each row wakes.
    pub woken: f32,
}

/// Bytes in memory.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub matrices: usize,
    /// The experts' part of that which a token does not read.
    pub unread: usize,
    pub head: usize,
}

/// Which head serves, and why.
pub(crate) struct Verdict {
    pub sketch: bool,
    pub reason: String,
}

impl Info {
    /// Without `sizes`, they are foretold from the file's headers.
    pub(crate) fn new(
        checkpoint: &Checkpoint,
        options: &Options,
        sizes: Option<Sizes>,
        head: Verdict,
    ) -> Result<Self, Error> {
        let config = checkpoint.config();
        let summary = citric_pack::summarize(checkpoint, options.weights, options.isa)?;
        let sizes = sizes.unwrap_or(Sizes {
            matrices: (summary.memory_bytes - summary.head_bytes) as usize,
            unread: summary.unread_bytes as usize,
            head: summary.head_bytes as usize,
        });
        let (sketch_bytes, head_bytes_read) = match head.sketch {
            true => {
                let [scan, record] = SketchHead::bytes(config.vocab_size, config.hidden_size);
                let refined = options.sketch_candidates.unwrap_or(TYPICAL_REFINED_ROWS);
                (scan + record * config.vocab_size, scan + record * refined.min(config.vocab_size))
            }
            false => (0, sizes.head),
        };
        let bytes_per_token = sizes.matrices - sizes.unread + head_bytes_read;
        let sparse =
            config.layers.iter().find_map(|layer| layer.experts.filter(|it| it.used < it.count));
        let experts = sparse.map_or_else(ExpertReads::default, |experts| {
            let woken = experts.used as f32 / experts.count as f32;
            let read = sizes.unread as f32 * woken / (1.0 - woken);
            ExpertReads { share: read / bytes_per_token as f32, woken }
        });
        Ok(Self {
            architecture: config.architecture.clone(),
            vocab_size: config.vocab_size,
            hidden_size: config.hidden_size,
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
            bytes_per_token: bytes_per_token as u64,
            weight_bytes: (sizes.matrices + sizes.head + sketch_bytes) as u64,
            is_mapped: false,
            parameters: summary.parameters,
            matrix_weights: summary.active_weights,
            experts,
        })
    }
}
