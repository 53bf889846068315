use std::any::Any;

/// Why a request or a load failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the prompt is empty: it needs at least one token")]
    EmptyPrompt,

    #[error(
        "{place} has token id {token}, which is out of range: the vocabulary has {vocab_size} ids, \
         from 0"
    )]
    TokenOutOfRange { place: &'static str, token: i128, vocab_size: usize },

    #[error("{name} must be {expected}, not {found}")]
    Parameter { name: &'static str, expected: &'static str, found: String },

    /// LiteLLM and LangChain know this error by the words "prompt is too long".
    #[error(
        "the prompt is too long: it has {tokens} tokens, but the context holds {context}. Shorten \
         it, or load the model with a larger context"
    )]
    ContextOverflow { tokens: usize, context: usize },

    #[error(
        "the request can never fit in the KV cache: its {tokens} tokens (prompt and max_tokens) \
         need {needed_bytes} bytes, and kv_budget is {budget_bytes}, enough for {capacity}; \
         shorten the request or raise kv_budget"
    )]
    OverBudget { tokens: usize, needed_bytes: usize, budget_bytes: usize, capacity: usize },

    #[error(
        "the logits of {tokens} tokens take {bytes} bytes, more than is free: pass fewer tokens, \
         or use `score`"
    )]
    LogitsTooLarge { tokens: usize, bytes: usize },

    #[error("this model was loaded without a sketch: load it with head=\"sketch\"")]
    NoSketch,

    #[error(
        "this model was saved without its vocabulary head (lm_head), so it gives embeddings but no \
         tokens: call `embed`, or load a model that generates text"
    )]
    NoHead,

    #[error("logit_bias and any constraint leave no token to choose: relax them")]
    NoTokenLeft,

    #[error("the constraint cannot be enforced; simplify it or leave it out. {0}")]
    Constraint(String),

    #[error(
        "the model gave a NaN or infinite logit: its weights are probably damaged, so download or \
         convert it again"
    )]
    NotFinite,

    /// The model could not be loaded or run.
    #[error("{0}")]
    Model(String),

    /// The model cannot have the load options that were asked for.
    #[error("{0}")]
    Options(String),

    #[error("could not start the engine's threads: {0}")]
    Threads(String),

    #[error("the model is closed: load it again")]
    Closed,

    #[error(
        "the model was loaded before this process forked, and threads do not survive a fork: load \
         it again in this process"
    )]
    Forked,

    #[error("the engine panicked, which is a bug worth reporting: {0}")]
    Panic(String),
}

impl From<citric_model::Error> for Error {
    fn from(error: citric_model::Error) -> Self {
        use citric_model::Error::{Context, NoSketch};
        match error {
            Context { .. } | NoSketch(_) => Self::Options(error.to_string()),
            _ => Self::Model(error.to_string()),
        }
    }
}

impl From<citric_pool::PoolError> for Error {
    fn from(error: citric_pool::PoolError) -> Self {
        match error {
            citric_pool::PoolError::ThreadCount(_) => Self::Options(error.to_string()),
            _ => Self::Threads(error.to_string()),
        }
    }
}

/// Returns an [`Error::Parameter`] unless `valid`.
pub(crate) fn require(
    valid: bool,
    name: &'static str,
    expected: &'static str,
    found: impl ToString,
) -> Result<(), Error> {
    if valid {
        return Ok(());
    }
    Err(Error::Parameter { name, expected, found: found.to_string() })
}

pub(crate) fn check_tokens<'a>(
    place: &'static str,
    tokens: impl IntoIterator<Item = &'a u32>,
    vocab_size: usize,
) -> Result<(), Error> {
    match tokens.into_iter().find(|&&token| token as usize >= vocab_size) {
        Some(&token) => Err(Error::TokenOutOfRange { place, token: token.into(), vocab_size }),
        None => Ok(()),
    }
}

pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
