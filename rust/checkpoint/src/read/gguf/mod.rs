//! GGUF files, whole or split.

mod config;
mod end_tokens;
mod header;
mod layers;
mod rope;
mod rotation;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::model::family::Family;
use crate::read::fields::{COUNT, Fields};
use crate::read::safetensors;
use crate::read::source::{self, Entries, MappedFile, Source};
use crate::{Error, Metadata, Result};

pub use end_tokens::END_TOKENS;
pub use header::{MAGIC, without_tensors};

/// Opens a file. Any part of a split model stands for them all.
pub fn open(path: &Path) -> Result<Source> {
    let mut entries = Entries::new();
    let mut files = vec![MappedFile::open(path)?];
    let mut metadata = read(&files[0], &mut entries)?;
    let count = Fields::new(&metadata, "").or("split.count", COUNT, 1)?;
    if count > 1 {
        let (stem, _) = split_name(path).ok_or_else(|| {
            Error::NotAModel(format!(
                "the file is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf and so on"
            ))
        })?;
        (entries, files) = Default::default();
        for index in 0..count {
            let file = MappedFile::open_part(&part_path(path, stem, index, count))?;
            let keys = read(&file, &mut entries)?;
            let fields = Fields::new(&keys, "split.");
            if (fields.or("no", COUNT, index)?, fields.or("count", COUNT, 1)?) != (index, count) {
                let reason =
                    format!("its header says that it is not part {} of {count}", index + 1);
                return Err(Error::Damaged(reason).at(&file.path));
            }
            if index == 0 {
                metadata = keys;
            }
            files.push(file);
        }
    }
    let (config, layout) = config::read(&metadata, &mut entries)?;
    Ok(Source { files, entries, config, layout, metadata: Some(metadata) })
}

/// Opens safetensors files with GGUF's names. The first file has no tensors, but GGUF's keys.
pub fn open_converted(files: Vec<MappedFile>) -> Result<Source> {
    let mut entries = Entries::new();
    let metadata = read(&files[0], &mut entries)?;
    for file in &files[1..] {
        safetensors::add_tensors(&mut entries, file)?;
    }
    let (config, layout) = config::read(&metadata, &mut entries)?;
    Ok(Source { files, entries, config, layout, metadata: Some(metadata) })
}

/// The tensors that [`open`] takes into the config.
pub fn rope_entries(files: &[MappedFile]) -> Result<Entries> {
    let mut entries = Entries::new();
    for file in files {
        read(file, &mut entries)?;
    }
    entries.retain(|name, _| name.starts_with("rope_"));
    Ok(entries)
}

/// The keys and values of one GGUF file, which need not hold a model.
pub fn gguf_metadata(path: &Path) -> Result<Metadata> {
    read(&MappedFile::open(path)?, &mut Entries::new())
}

/// Checks the architecture, given the first bytes of a file. Writers make it the first key.
pub fn check_start(start: &[u8]) -> Result<()> {
    match header::first_pair(start)? {
        (key, Value::String(name)) if key == "general.architecture" => {
            Family::of_architecture(&name).map(drop)
        }
        _ => Ok(()),
    }
}

fn read(file: &MappedFile, entries: &mut Entries) -> Result<Metadata> {
    let read = header::read(&file.bytes).and_then(|header| {
        source::extend(entries, header.tensors)?;
        Ok(header.metadata)
    });
    read.map_err(|error| error.at(&file.path))
}

/// `NAME` and the number in `NAME-00002-of-00003.gguf`.
pub fn split_name(path: &Path) -> Option<(&str, usize)> {
    let (rest, _count) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    Some((stem, number.parse().ok()?))
}

fn part_path(sibling: &Path, stem: &str, index: usize, count: usize) -> PathBuf {
    sibling.with_file_name(format!("{stem}-{:05}-of-{count:05}.gguf", index + 1))
}
