//! The folder that `citric convert` writes: a manifest that lists safetensors files.

use std::path::Path;

use crate::read::fields::{Fields, SIZE, bad_key};
use crate::read::hf;
use crate::read::source::{MappedFile, Source, is_file_name};
use crate::{Error, Result};

pub const MANIFEST: &str = "citric.json";

/// The newest version of the format. Every earlier one must stay readable.
const VERSION: usize = 1;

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
    hf::open_files(folder, checksums.keys().map(file).collect::<Result<_>>()?)
}
