const MB: u64 = 1_000_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Pack(#[from] citric_pack::Error),
    #[error(
        "the model needs {} MB of memory, but only {} MB is available; free some, or choose a smaller model or fewer bits",
        needed / MB, available / MB
    )]
    TooLarge { needed: u64, available: u64 },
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
}
