//! Hugging Face's layout: safetensors files with JSON beside them. Citric's file is one of these.

mod config;
mod layers;
mod rope;
mod tensors;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use crate::read::fields::{Fields, TEXT, TOKENS, bad_key};
use crate::read::source::{Entries, MappedFile, Source, is_file_name};
use crate::read::{fused, safetensors};
use crate::tensor::mapping::Bytes;
use crate::{Error, Metadata, Result};

pub const INDEX: &str = "model.safetensors.index.json";

/// Lists the matrices of a model like Ternary Bonsai 2 that need their inputs rotated.
const ROTATIONS: &str = "hadamard_packing.json";

/// Parsed JSON takes many times its bytes. The index of a hundred layers has 0.2 MB.
const MAX_JSON_BYTES: usize = 4 << 20;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// Citric's file comes with no config. It holds Gemma 3 1B.
const CITRIC_CONFIG: &str = r#"{
    "model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 1152,
    "intermediate_size": 6912, "num_hidden_layers": 26, "num_attention_heads": 4,
    "num_key_value_heads": 1, "sliding_window": 512, "max_position_embeddings": 32768,
    "eos_token_id": [1, 106]
}"#;

/// Opens a safetensors file, or an index and the files it lists.
pub fn open(path: &Path) -> Result<Source> {
    let folder = path.parent().unwrap_or(Path::new(""));
    let parts = parts(&folder.join(INDEX))?;
    let files = if path.ends_with(INDEX) || parts.iter().any(|part| path.ends_with(part)) {
        parts.iter().map(|part| MappedFile::open_part(&folder.join(part))).collect::<Result<_>>()?
    } else {
        vec![MappedFile::open(path)?]
    };
    open_files(folder, files)
}

/// Opens safetensors files whose config is in `folder`.
pub fn open_files(folder: &Path, files: Vec<MappedFile>) -> Result<Source> {
    if folder.join(ROTATIONS).exists() {
        let what = format!("a safetensors model whose matrices are stored rotated ({ROTATIONS})");
        return Err(Error::unsupported(what, "use its GGUF file"));
    }
    let mut entries = Entries::new();
    for file in &files {
        safetensors::add_tensors(&mut entries, file)?;
    }
    entries.retain(|name, _| !tensors::is_unused(name));

    let config_path = folder.join("config.json");
    let json = match read_json(&config_path)? {
        Some(json) => json,
        None if tensors::is_citric(&entries) => config::built_in(CITRIC_CONFIG),
        None => {
            return Err(Error::NotAModel("there is no config.json beside the weights".into()));
        }
    };
    let (mut config, layout) =
        config::read(&json, &entries).map_err(|error| error.at(&config_path))?;
    fused::split(&mut entries, &config, &layout)?;

    let generation_path = folder.join("generation_config.json");
    if let Some(json) = read_json(&generation_path)? {
        let tokens = |key| {
            Fields::new(&json, "")
                .or(key, TOKENS, vec![])
                .map_err(|error| error.at(&generation_path))
        };
        config.stop_tokens.extend(tokens("eos_token_id")?);
        config.suppressed_tokens = tokens("suppress_tokens")?;
    }
    Ok(Source { files, entries, config, layout, metadata: None })
}

/// Checks the text of a `config.json` as far as that is possible without the tensors.
pub fn check(text: &[u8]) -> Result<()> {
    config::read(&parse(&text[..text.len().min(MAX_JSON_BYTES)])?, &Entries::new()).map(drop)
}

/// The files that an index lists, or none if there is no index.
fn parts(index: &Path) -> Result<BTreeSet<String>> {
    let Some(json) = read_json(index)? else {
        return Ok(BTreeSet::new());
    };
    let list = || {
        let map = Fields::new(&json, "").object("weight_map")?;
        let map = map.ok_or_else(|| Error::MissingKey("weight_map".into()))?;
        let part = |tensor: &String| match map.required(tensor, TEXT)? {
            name if !is_file_name(&name) => Err(bad_key(tensor, name, "a file in the same folder")),
            name => Ok(name),
        };
        map.keys().map(part).collect::<Result<_>>()
    };
    list().map_err(|error| error.at(index))
}

pub fn read_json(path: &Path) -> Result<Option<Metadata>> {
    match Bytes::map(path) {
        Ok(bytes) if bytes.len() > MAX_JSON_BYTES => {
            Err(Error::unsupported("a JSON file of over 4 MiB", "check that it is the model's")
                .at(path))
        }
        Ok(bytes) => parse(&bytes).map(Some).map_err(|error| error.at(path)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::Io(cause).at(path)),
    }
}

fn parse(bytes: &[u8]) -> Result<Metadata> {
    let text = str::from_utf8(bytes).map_err(|_| Error::NotUtf8)?;
    serde_json::from_str(text.trim_start_matches(BYTE_ORDER_MARK))
        .map_err(|cause| Error::Damaged(format!("it is not a JSON object: {cause}")))
}
