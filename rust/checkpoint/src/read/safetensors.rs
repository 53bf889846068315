//! The safetensors header: its length as a `u64`, then JSON.
//!
//! The `safetensors` crate insists that a tensor's type and shape account for its bytes. Citric's
//! file promises only its offsets, so here lengths are checked when a tensor is given its place.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::read::checks;
use crate::read::source::{self, Entries, Entry, MappedFile};
use crate::tensor::encoding::Encoding;
use crate::tensor::mapping::Bytes;
use crate::{Error, Result, Tensor};

/// Parsed JSON takes many times its bytes. A model of a hundred layers needs under 1 MB.
const MAX_HEADER_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub struct Declaration {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub data_offsets: [usize; 2],
}

pub struct Header {
    pub metadata: Value,
    pub tensors: Vec<(String, Entry)>,
}

pub fn add_tensors(entries: &mut Entries, file: &MappedFile) -> Result<()> {
    read(&file.bytes)
        .and_then(|header| source::extend(entries, header.tensors))
        .map_err(|error| error.at(&file.path))
}

/// The tensors of any file of floats, such as an adapter. All but the matrices make one row.
pub fn float_tensors(path: &Path) -> Result<Vec<Tensor>> {
    let mut entries = Entries::new();
    add_tensors(&mut entries, &MappedFile::open(path)?)?;
    let tensors = entries.iter().map(|(name, entry)| checks::as_matrix(name, entry));
    tensors.collect::<Result<_>>().map_err(|error| error.at(path))
}

pub fn read(file: &Bytes) -> Result<Header> {
    source::refuse_failed_download(file)?;
    let cut = || Error::Damaged("it ends within its header".into());
    let (len, rest) = file.split_first_chunk().ok_or_else(cut)?;
    let len = u64::from_le_bytes(*len);
    if len > u32::MAX.into() || rest.first().is_some_and(|&byte| byte != b'{') {
        return Err(Error::NotAModel("the file is neither safetensors nor GGUF".into()));
    }
    if len > MAX_HEADER_BYTES {
        return Err(Error::unsupported("a header of over 16 MiB", "split the file"));
    }
    let json = rest.get(..len as usize).ok_or_else(cut)?;
    let data_start = size_of::<u64>() + json.len();
    let invalid = |cause| Error::Damaged(format!("its header is invalid: {cause}"));
    let mut header: BTreeMap<String, Value> = serde_json::from_slice(json).map_err(invalid)?;
    let metadata = header.remove("__metadata__").unwrap_or_default();
    let tensors = header.into_iter().map(|(name, value)| {
        let Declaration { dtype, shape, data_offsets: [start, end] } =
            serde_json::from_value(value).map_err(invalid)?;
        let bytes = end
            .checked_sub(start)
            .and_then(|len| file.slice(data_start.checked_add(start)?, len))
            .ok_or_else(|| Error::Damaged(format!("tensor `{name}` runs past its end")))?;
        let encoding = match dtype.as_str() {
            "F32" => Ok(Encoding::F32),
            "F16" => Ok(Encoding::F16),
            "BF16" => Ok(Encoding::BF16),
            _ => Err(dtype),
        };
        Ok((name, Entry { encoding, shape, bytes, scale: None, rotation: None }))
    });
    Ok(Header { metadata, tensors: tensors.collect::<Result<_>>()? })
}
