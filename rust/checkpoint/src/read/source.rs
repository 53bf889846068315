//! What the reader of a kind of file hands over.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use citric_formats::InputMap;

use crate::model::layout::Layout;
use crate::tensor::encoding::Encoding;
use crate::tensor::mapping::Bytes;
use crate::{Config, Error, Form, Metadata, Result};

pub struct Source {
    pub files: Vec<MappedFile>,
    pub entries: Entries,
    pub config: Config,
    pub layout: Layout,
    pub metadata: Option<Metadata>,
}

#[derive(Debug)]
pub struct MappedFile {
    pub path: PathBuf,
    pub bytes: Bytes,
    /// The checksum that it should have, if one is known.
    pub crc32: Option<u32>,
}

impl MappedFile {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = Bytes::map(path).map_err(|cause| Error::Io(cause).at(path))?;
        Ok(Self { path: path.into(), bytes, crc32: None })
    }

    /// Reads the file through, if it has a checksum.
    pub fn verify(&self) -> Result<()> {
        let Some(expected) = self.crc32 else { return Ok(()) };
        let found = crc32fast::hash(&self.bytes);
        self.bytes.release();
        if found == expected { Ok(()) } else { Err(Error::Checksum.at(&self.path)) }
    }

    /// Opens one file of a split model.
    pub fn open_part(path: &Path) -> Result<Self> {
        if path.exists() { Self::open(path) } else { Err(Error::MissingPart.at(path)) }
    }
}

/// Whether `name` stays within the folder that it is joined to.
pub fn is_file_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}

pub type Entries = BTreeMap<String, Entry>;

/// A tensor as a file's header declares it.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The type, or the name of one that says nothing by itself, such as `U8`.
    pub encoding: Result<Encoding, String>,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub bytes: Bytes,
    /// The factor that an I2_S tensor ends with.
    pub scale: Option<f32>,
    /// What inputs must pass through, if the rows are stored rotated.
    pub rotation: Option<Arc<InputMap>>,
}

/// The tensor that has a row for each of a matrix's: its weights, or the codes of a packed form.
pub fn matrix_entry<'a>(entries: &'a Entries, stem: &str) -> Option<&'a Entry> {
    let mut ends = ["weight"].into_iter().chain(Form::CONVERTED.map(Form::codes_name));
    ends.find_map(|end| entries.get(&format!("{stem}.{end}")))
}

/// Adds one file's tensors, which must be new and must not overlap.
pub fn extend(entries: &mut Entries, mut more: Vec<(String, Entry)>) -> Result<()> {
    more.sort_by_key(|(_, entry)| (entry.bytes.range().start, entry.bytes.len()));
    for ((first, a), (second, b)) in more.iter().zip(more.iter().skip(1)) {
        if a.bytes.range().end > b.bytes.range().start {
            return Err(Error::Damaged(format!("tensors `{first}` and `{second}` overlap")));
        }
    }
    for (name, entry) in more {
        if entries.contains_key(&name) {
            return Err(Error::Damaged(format!("tensor `{name}` occurs twice")));
        }
        entries.insert(name, entry);
    }
    Ok(())
}

/// Says what a file is, if it is one of the things that a failed download leaves.
pub fn refuse_failed_download(bytes: &[u8]) -> Result<()> {
    let start = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    let reason = if bytes.is_empty() {
        "the file is empty; download it again"
    } else if start.starts_with(b"<!doctype") || start.starts_with(b"<html") {
        "the file is an HTML page; download the raw file instead"
    } else if start.starts_with(b"version https://git-lfs") {
        "the file is a Git LFS pointer; run `git lfs pull`"
    } else {
        return Ok(());
    };
    Err(Error::NotAModel(reason.into()))
}
