use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another error, and the file or folder that it is about.
    #[error("{}: {cause}", path.display())]
    At { path: PathBuf, cause: Box<Error> },
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("not a model: {0}")]
    NotAModel(String),
    #[error("the file is damaged or incomplete ({0}); download it again")]
    Damaged(String),
    #[error("the file is not UTF-8 text; save it as UTF-8")]
    NotUtf8,
    #[error("the file does not match its checksum; copy or convert the model again")]
    Checksum,
    #[error("the checkpoint is for another model: this one has no float matrix `{0}`")]
    OtherModel(String),
    #[error("this part of a split model is missing; put it beside the others")]
    MissingPart,
    #[error("the config lacks `{0}`")]
    MissingKey(String),
    #[error("`{key}` is {found}, but must be {expected}")]
    BadKey { key: String, found: String, expected: String },
    #[error("{what} is not supported; {way_out}")]
    Unsupported { what: String, way_out: String },
    #[error("tensor `{0}` is missing; check that the config and the weights are of one model")]
    MissingTensor(String),
    #[error(
        "tensor `{name}` has no place in a {architecture} model with this config, \
         and leaving it out could change the answers"
    )]
    UnknownTensor { name: String, architecture: String },
    #[error("tensor `{name}` has shape {found:?}, but the config asks for shape {expected:?}")]
    Shape { name: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("tensor `{name}` holds {found}; download or convert the model again")]
    BadValues { name: String, found: &'static str },
}

impl Error {
    /// Names the file, unless one is named already.
    pub(crate) fn at(self, path: &Path) -> Self {
        match self {
            Self::At { .. } => self,
            cause => Self::At { path: path.into(), cause: Box::new(cause) },
        }
    }

    pub(crate) fn unsupported(what: impl Into<String>, way_out: impl Into<String>) -> Self {
        Self::Unsupported { what: what.into(), way_out: way_out.into() }
    }

    pub fn not_finite(name: &str) -> Self {
        Self::BadValues { name: name.into(), found: "NaN, infinite or absurdly large values" }
    }
}
