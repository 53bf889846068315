//! What a user can choose about a model, and what `auto` comes to.

use std::path::PathBuf;

use citric_checkpoint::{Checkpoint, Config};
use citric_kernels::attention::CacheType;
use citric_kernels::{Isa, Rounding, signs};
use citric_pack::Precision;

use crate::Error;

/// Below this many tokens, the later stages cost as much as the sketch saves.
const SMALLEST_SKETCHED_VOCAB: usize = 16_384;

/// A scan reads over a bit for each weight. A head with fewer than this many is as quick to read whole.
const LEAST_SKETCHED_BITS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadChoice {
    Auto,
    Sketch,
    Exact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvChoice {
    Auto,
    Int8,
    F16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageChoice {
    Auto,
    Memory,
    Mapped,
}

pub struct Options<'a> {
    pub weights: Precision,
    pub head: HeadChoice,
    pub kv: KvChoice,
    pub storage: StorageChoice,
    pub isa: Isa,
    pub context: Option<usize>,
    pub cache_dir: PathBuf,
    /// A fixed number of tokens to take from the scan, in place of all that could win.
    pub sketch_candidates: Option<usize>,
    /// Openings for the text that calibration samples. Called only at a first load.
    pub seed_prompts: &'a (dyn Fn() -> Vec<Vec<u32>> + Sync),
    /// Tells the user something that a load is about to do.
    pub note: &'a (dyn Fn(&str) + Sync),
}

impl Options<'static> {
    /// Everything on `auto`, without seed prompts or notes.
    pub fn new(isa: Isa, cache_dir: PathBuf) -> Self {
        Self {
            weights: Precision::Auto,
            head: HeadChoice::Auto,
            kv: KvChoice::Auto,
            storage: StorageChoice::Auto,
            isa,
            context: None,
            cache_dir,
            sketch_candidates: None,
            seed_prompts: &Vec::new,
            note: &|_| (),
        }
    }
}

impl Options<'_> {
    pub(crate) fn config(&self, checkpoint: &Checkpoint) -> Result<Config, Error> {
        Ok(checkpoint.config().within(self.context(checkpoint.config())?))
    }

    pub(crate) fn is_reference(&self) -> bool {
        self.weights == Precision::F32
    }

    pub(crate) fn context(&self, config: &Config) -> Result<usize, Error> {
        match self.context.unwrap_or(config.context) {
            context if (1..=config.context).contains(&context) => Ok(context),
            wanted => Err(Error::Context { wanted, most: config.context }),
        }
    }

    /// The seed prompts that this model can run.
    pub(crate) fn usable_seed_prompts(&self, config: &Config) -> Vec<Vec<u32>> {
        let is_usable = |prompt: &Vec<u32>| {
            !prompt.is_empty() && prompt.iter().all(|&token| (token as usize) < config.vocab_size)
        };
        (self.seed_prompts)().into_iter().filter(is_usable).collect()
    }

    /// An int8 key has one scale, so it suits only keys whose coordinates are alike in size. A RoPE
    /// that magnifies the scores magnifies their rounding errors too.
    pub(crate) fn cache_type(&self, checkpoint: &Checkpoint) -> CacheType {
        let magnifies = checkpoint.config().ropes.iter().any(|rope| rope.magnitude > 1.0);
        match self.kv {
            KvChoice::Auto if self.is_reference() => CacheType::F32,
            KvChoice::Auto if checkpoint.has_uneven_keys() || magnifies => CacheType::F16,
            KvChoice::Auto | KvChoice::Int8 => CacheType::Int8,
            KvChoice::F16 => CacheType::F16,
        }
    }

    /// For the inputs of the decoder's projections.
    pub(crate) fn rounding(&self, config: &Config) -> Rounding {
        match config.token_rounding {
            _ if self.is_reference() => reference_rounding(config),
            Some(rounding) => Rounding::Token { floor: rounding.floor },
            None => Rounding::Blocks,
        }
    }

    /// Why the exact head serves alone, if that is known before a sketch is tried.
    pub(crate) fn reason_for_exact_head(
        &self,
        config: &Config,
        width: usize,
        head_bytes: usize,
    ) -> Result<Option<&'static str>, Error> {
        let obstacle = if self.is_reference() {
            Some("the reference mode rounds nothing")
        } else {
            (width > signs::MAX_COLS).then_some("the model is too wide for a sketch")
        };
        match (self.head, obstacle) {
            (HeadChoice::Exact, _) => Ok(Some("it was asked for")),
            (HeadChoice::Sketch, Some(obstacle)) => Err(Error::NoSketch(obstacle)),
            (HeadChoice::Auto, None) if config.vocab_size < SMALLEST_SKETCHED_VOCAB => {
                Ok(Some("the vocabulary is too small to gain from a sketch"))
            }
            (HeadChoice::Auto, None)
                if self.sketch_candidates.is_none()
                    && 8 * head_bytes < LEAST_SKETCHED_BITS * config.vocab_size * width =>
            {
                Ok(Some("the head has too few bits to gain from a sketch"))
            }
            _ => Ok(obstacle),
        }
    }
}

/// None, but for the rounding that defines a BitNet model.
pub(crate) fn reference_rounding(config: &Config) -> Rounding {
    let defining = config.token_rounding.filter(|rounding| rounding.in_reference);
    Rounding::Float { token_floor: defining.map(|rounding| rounding.floor) }
}
