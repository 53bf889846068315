//! A model on disk, opened and checked but not yet read.

use std::fs;
use std::path::{Path, PathBuf};

use citric_pool::{Team, platform};
use xxhash_rust::xxh3::xxh3_64;

use crate::model::layout::{Layout, Projections};
use crate::read::multi_token::MultiTokenHead;
use crate::read::source::{Entries, Entry, MappedFile, Source};
use crate::read::{checks, converted, gguf, hf, safetensors};
use crate::{
    Config, DraftHeadKind, Encoding, Error, Form, Layer, Metadata, Result, Role, Tensor, Weights,
    bind,
};

/// The weights in a folder, best first.
const KNOWN_FILES: [&str; 5] = [
    converted::MANIFEST,
    "model-trit5.safetensors",
    "model-ternary.safetensors",
    "model.safetensors",
    hf::INDEX,
];

/// These spell the prompts that calibration runs, so what is cached depends on them too.
const TOKENIZER_FILES: [&str; 8] = [
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

#[derive(Debug)]
pub struct Checkpoint {
    files: Vec<MappedFile>,
    entries: Entries,
    config: Config,
    layout: Layout,
    metadata: Option<Metadata>,
    stored: Weights<Tensor>,
    multi_token_head: Option<MultiTokenHead>,
    parameters: usize,
    /// A hash of where the model is.
    place: u64,
    /// A hash of what it is.
    state: u64,
}

impl Checkpoint {
    /// Opens a folder or a file, and checks every tensor's name and shape. No matrix is read.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_under(path, None)
    }

    /// As [`Self::open`]. The QTEA matrices or float tensors in `overlay` take the place of the model's own.
    pub fn open_under(path: &Path, overlay: Option<&Path>) -> Result<Self> {
        let checkpoint = Self::open_any(path, overlay)?;
        let content = match checkpoint.config.draft_head {
            None => return Ok(checkpoint),
            Some(DraftHeadKind::MultiToken) => "a multi-token head",
            Some(DraftHeadKind::Assistant { .. }) => "an assistant",
        };
        let reason = format!("it is {content} without its model; load that, with this as `draft`");
        Err(Error::NotAModel(reason).at(path))
    }

    /// Opens a model or a draft head.
    pub fn open_draft(path: &Path) -> Result<Self> {
        Self::open_any(path, None)
    }

    /// The draft head in the model's own files, if they hold one.
    pub fn multi_token_head(&self) -> Result<Option<Self>> {
        let Some(MultiTokenHead { entries, config, layout }) = self.multi_token_head.clone() else {
            return Ok(None);
        };
        let (stored, parameters) = bind::bind(entries.clone(), &config, &layout)?;
        let [place, state] = [self.place, self.state].map(|hash| xxh3_64(&hash.to_le_bytes()));
        Ok(Some(Self {
            files: Vec::new(),
            entries,
            config,
            layout,
            metadata: None,
            stored,
            multi_token_head: None,
            parameters,
            place,
            state,
        }))
    }

    fn open_any(path: &Path, overlay: Option<&Path>) -> Result<Self> {
        let file = if path.is_dir() {
            find_weights(path).map_err(|error| error.at(path))?
        } else {
            path.into()
        };
        Self::open_file(&file, overlay).map_err(|error| error.at(&file))
    }

    /// Whether a bias or a norm's weights can make a few of a key's coordinates dwarf the rest.
    pub fn has_uneven_keys(&self) -> bool {
        !self.layout.features.keys_suit_int8
            && self.stored.layers.iter().any(Layer::has_uneven_keys)
    }

    fn open_file(path: &Path, overlay: Option<&Path>) -> Result<Self> {
        // The hub's cache has files with no extension.
        let is_gguf =
            has_extension(path, "gguf") || MappedFile::open(path)?.bytes.starts_with(gguf::MAGIC);
        let Source { mut files, mut entries, mut config, mut layout, metadata } = if is_gguf {
            gguf::open(path)?
        } else if path.ends_with(converted::MANIFEST) {
            converted::open(path)?
        } else {
            hf::open(path)?
        };
        let mut place = xxh3_64(fs::canonicalize(&files[0].path)?.as_os_str().as_encoded_bytes());
        if let Some(overlay) = overlay {
            files.push(lay_over(&mut entries, overlay)?);
            place ^= xxh3_64(overlay.as_os_str().as_encoded_bytes());
        }
        crate::read::config::finish(&mut config)?;
        let mut multi_token_head = MultiTokenHead::take(&mut entries, &config, &layout)?;
        let layers = format!("{}{}.", layout.prefix, layout.names.layers);
        let is_alone = !entries.keys().any(|name| name.starts_with(&layers));
        if let Some(head) = multi_token_head.take_if(|_| is_alone) {
            MultiTokenHead { entries, config, layout } = head;
        }
        let (stored, parameters) = bind::bind(entries.clone(), &config, &layout)?;

        let mut state = format!("{place} {config:?} {:?}", layout.projections);
        for file in &files {
            let stat = fs::metadata(&file.path)?;
            state += &format!(" {} {:?}", stat.len(), platform::file_times(&stat));
            file.bytes.release();
        }
        for name in TOKENIZER_FILES.iter().filter(|_| !is_gguf) {
            if let Ok(stat) = fs::metadata(path.with_file_name(name)) {
                state += &format!(" {name} {} {:?}", stat.len(), platform::file_times(&stat));
            }
        }
        Ok(Self {
            files,
            entries,
            config,
            layout,
            metadata,
            stored,
            multi_token_head,
            parameters,
            place,
            state: xxh3_64(state.as_bytes()),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The decoder's matrices as they are stored.
    pub fn matrices(&self) -> Vec<(Role, Tensor)> {
        self.stored.matrices()
    }

    /// The model's tensors, if they are all plain floats or a GGUF file's Q8_0. All but the matrices
    /// make one row.
    pub fn float_tensors(&self) -> Option<Vec<Tensor>> {
        if self.layout.projections != Projections::Plain || self.config.token_rounding.is_some() {
            return None;
        }
        let mut entries = self.entries.clone();
        if self.metadata.is_some() {
            entries.extend(gguf::rope_entries(&self.files).ok()?);
        }
        let names = &self.layout.names;
        let taps = [names.delta_net.convolution, names.convolution.taps];
        let tensor = |(name, mut entry): (String, Entry)| {
            if taps.iter().any(|stem| name.ends_with(&format!(".{stem}.weight"))) {
                entry.shape = vec![entry.shape.iter().product()];
            }
            let tensor = checks::as_matrix(&name, &entry).ok()?;
            let is_precise = tensor.encoding().is_float() || tensor.encoding() == Encoding::Q8_0;
            (is_precise && tensor.input_map().is_none()).then_some(tensor)
        };
        entries.into_iter().map(tensor).collect()
    }

    /// For a GGUF file, one with the same keys and values and no tensors.
    pub fn gguf_header(&self) -> Result<Option<Vec<u8>>> {
        self.metadata.as_ref().map(|_| gguf::without_tensors(&self.files[0].bytes)).transpose()
    }

    /// The keys and values of a GGUF file.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    /// Changes when the weights, the config or the tokenizer do. It is safe in a file name.
    pub fn fingerprint(&self) -> String {
        format!("{}-{:016x}", self.config.architecture, self.state)
    }

    /// Changes when the files move, but not when they change. It is safe in a file name.
    pub fn place_name(&self) -> String {
        format!("{}-{:016x}", self.config.architecture, self.place)
    }

    /// The weights as the files store them. Their values have not been checked.
    pub fn stored(&self) -> &Weights<Tensor> {
        &self.stored
    }

    /// A tied head counts once.
    pub fn parameters(&self) -> usize {
        self.parameters
    }

    pub fn file_bytes(&self) -> usize {
        self.files.iter().map(|file| file.bytes.len()).sum()
    }

    /// False for a model that was saved without its head. Its embedding table then stands in.
    pub fn has_head(&self) -> bool {
        !self.layout.is_headless
    }

    /// Whether the projections are BitNet's master weights; see [`Tensor::ternarized`].
    pub fn has_master_weights(&self) -> bool {
        self.layout.projections == Projections::Masters
    }

    /// Whether the down projections and those of the per-layer inputs lose too much at 4 bits.
    pub fn has_sensitive_outputs(&self) -> bool {
        self.layout.features.sensitive_outputs
    }

    /// Reads through each file that has a checksum.
    pub fn verify(&self, team: &Team) -> Result<()> {
        team.map(self.files.len(), |file| self.files[file].verify()).into_iter().collect()
    }
}

/// Adds a file's tensors to `entries`, and takes out those that they replace.
fn lay_over(entries: &mut Entries, overlay: &Path) -> Result<MappedFile> {
    let (file, mut added) = (MappedFile::open(overlay)?, Entries::new());
    safetensors::add_tensors(&mut added, &file)?;
    for stem in added.keys().filter_map(|name| name.strip_suffix(Form::Qtea.codes_name())) {
        let name = format!("{stem}weight");
        if entries.remove(&name).is_none_or(|entry| entry.encoding.is_err()) {
            return Err(Error::OtherModel(name));
        }
    }
    entries.extend(added);
    Ok(file)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn find_weights(folder: &Path) -> Result<PathBuf> {
    if let Some(path) = KNOWN_FILES.iter().map(|name| folder.join(name)).find(|path| path.exists())
    {
        return Ok(path);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if has_extension(&path, "gguf") || has_extension(&path, "safetensors") {
            found.push(path);
        }
    }
    found.sort();
    found.dedup_by(|a, b| {
        let stems = (gguf::split_name(a), gguf::split_name(b));
        has_extension(a, "gguf") && matches!(stems, (Some((a, _)), Some((b, _))) if a == b)
    });
    match &found[..] {
        [only] => Ok(only.clone()),
        [] => Err(Error::NotAModel("the folder has no .safetensors or .gguf file".into())),
        several => {
            let names: Vec<_> =
                several.iter().filter_map(|path| path.file_name()?.to_str()).collect();
            Err(Error::NotAModel(format!(
                "the folder has several files of weights and no {}; name one of {}",
                hf::INDEX,
                names.join(", ")
            )))
        }
    }
}
