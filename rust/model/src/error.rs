use std::path::PathBuf;

pub fn megabytes(bytes: u64) -> String {
    format!("{} MB", bytes.div_ceil(1_000_000))
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Pack(#[from] citric_pack::Error),
    #[error(
        "the model needs {} of memory, but only {} is available; use storage=\"auto\" to read it from disk, or choose a smaller model or fewer bits",
        megabytes(*needed), megabytes(*available)
    )]
    TooLarge { needed: u64, available: u64 },
    #[error(
        "the model is to be mapped from disk instead of held in memory, which takes {} in the cache folder {}, but only {} is free; free some, or set CITRIC_CACHE to another folder",
        megabytes(*needed), folder.display(), megabytes(*free)
    )]
    NoDisk { needed: u64, free: u64, folder: PathBuf },
    #[error(
        "something wrote to the cache file that the weights are mapped from; load the model again"
    )]
    CacheModified,
    #[error("the system refused more memory ({0}); free some, or set a smaller kv_budget")]
    Allocation(#[from] std::io::Error),
    #[error("context is {wanted}, but must be between 1 and this model's own {most}")]
    Context { wanted: usize, most: usize },
    #[error("tensor `{0}` holds NaN or infinite values; download or convert the model again")]
    NotFinite(String),
    #[error("each window needs 1 to {context} token ids below {vocab_size}; check the tokenizer")]
    Window { context: usize, vocab_size: usize },
    #[error("head=\"sketch\" cannot be used, because {0}; use head=\"auto\"")]
    NoSketch(&'static str),
    #[error("the draft head was made for another model: {0}; use the head of this model and size")]
    OtherTarget(String),
}
