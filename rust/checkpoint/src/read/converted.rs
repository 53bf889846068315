//! The folder that `citric convert` writes: a manifest that lists safetensors files.

use std::path::Path;

use crate::read::fields::{Fields, SIZE, bad_key};
use crate::read::source::{MappedFile, Source, is_file_name};
use crate::read::{gguf, hf};
use crate::{Error, Result};

pub const MANIFEST: &str = "citric.json";

/// Stands for the config and the tokenizer, where the source was a GGUF file.
const GGUF_HEADER: &str = "gguf-header.bin";

/// The newest version of the format. Every earlier one must stay readable.
const VERSION: usize = 2;

pub fn open(path: &Path) -> Result<Source> {
    let manifest = hf::read_json(path)?.ok_or(Error::MissingPart)?;
    let fields = Fields::new(&manifest, "");
    let version = fields.required("version", SIZE)?;
    if version > VERSION {
        let way_out = format!("this release reads up to version {VERSION}, so upgrade citric-rs");
        return Err(Error::unsupported(format!("version {version} of the packed format"), way_out));
    }
    let checksums = fields.object("crc32")?.filter(|files| files.keys().next().is_some());
    let checksums = checksums.ok_or_else(|| Error::MissingKey("crc32".into()))?;
    let folder = path.parent().unwrap_or(Path::new(""));
    let file = |name: &String| {
        let checksum = checksums.value(name).and_then(|value| value.as_u64()?.try_into().ok());
        if !is_file_name(name) || checksum.is_none() {
            return Err(bad_key("crc32", name, "a file in the same folder, with its checksum"));
        }
        Ok(MappedFile { crc32: checksum, ..MappedFile::open_part(&folder.join(name))? })
    };
    let mut files: Vec<_> = checksums.keys().map(file).collect::<Result<_>>()?;
    match files.iter().position(|file| file.path.ends_with(GGUF_HEADER)) {
        Some(header) => {
            files.swap(0, header);
            gguf::open_converted(files)
        }
        None => hf::open_files(folder, files),
    }
}
