//! The header of one GGUF file. No count or offset in it is trusted.

use serde_json::Value;

use crate::read::fields::{Fields, SIZE};
use crate::read::source::{self, Entry};
use crate::tensor::encoding::Encoding;
use crate::tensor::mapping::Bytes;
use crate::{Error, Metadata, Result};

pub const MAGIC: &[u8] = b"GGUF";

// These bound what a header can make us allocate. The largest vocabularies take 16 MB and about
// a million values.
const MAX_HEADER_BYTES: usize = 128 << 20;
const MAX_VALUES: usize = 1 << 22;
const MAX_KEYS: usize = 1 << 16;
const MAX_NESTING: usize = 4;
const MAX_DIMENSIONS: u32 = 4;

/// An I2_S tensor ends with these, the first four of which are its scale.
const I2_S_TRAILER_BYTES: usize = 32;

pub struct Header {
    pub metadata: Metadata,
    /// Where the list of tensors starts.
    metadata_end: usize,
    pub tensors: Vec<(String, Entry)>,
}

/// A GGUF file with the keys and values of this one, and no tensors.
pub fn without_tensors(file: &Bytes) -> Result<Vec<u8>> {
    let mut bytes = file[..read(file)?.metadata_end].to_vec();
    // The count of tensors follows the magic and the version.
    bytes[MAGIC.len() + size_of::<u32>()..][..size_of::<u64>()].fill(0);
    Ok(bytes)
}

pub fn read(file: &Bytes) -> Result<Header> {
    source::refuse_failed_download(file)?;
    let bytes = &file[..file.len().min(MAX_HEADER_BYTES)];
    let mut reader = Reader { rest: bytes, values_left: MAX_VALUES, section: "header" };
    if reader.take(MAGIC.len())? != MAGIC {
        return Err(Error::NotAModel("the file does not start as a GGUF file does".into()));
    }
    match reader.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 2 | 3) => {
            return Err(Error::unsupported("a big-endian GGUF file", "use the little-endian one"));
        }
        version => {
            return Err(Error::unsupported(
                format!("GGUF version {version}"),
                "use version 2 or 3",
            ));
        }
    }
    let (tensor_count, key_count) = (reader.count(MAX_KEYS)?, reader.count(MAX_KEYS)?);

    reader.section = "metadata";
    let mut metadata = Metadata::new();
    for _ in 0..key_count {
        let (key, kind) = (reader.string()?, reader.u32()?);
        if metadata.contains_key(&key) {
            return Err(reader.damaged(&format!("has the key `{key}` twice")));
        }
        metadata.insert(key, reader.value(kind, 0)?);
    }
    let metadata_end = bytes.len() - reader.rest.len();
    reader.section = "list of tensors";
    let mut declared = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>>>()?;

    let alignment = Fields::new(&metadata, "").or("general.alignment", SIZE, 32)?;
    if let Some(tensor) = declared.iter().find(|tensor| !tensor.offset.is_multiple_of(alignment)) {
        return Err(Error::Damaged(format!("tensor `{}` is not aligned", tensor.name)));
    }
    let start = (bytes.len() - reader.rest.len()).next_multiple_of(alignment).min(file.len());
    let data = file.slice(start, file.len() - start).expect("the start is within the file");
    settle_q2_0(&mut declared, data.len());
    let tensors = declared.into_iter().map(|tensor| tensor.locate(&data)).collect::<Result<_>>()?;
    Ok(Header { metadata, metadata_end, tensors })
}

/// The first key and its value, from the start of a file.
pub fn first_pair(start: &[u8]) -> Result<(String, Value)> {
    let mut reader = Reader { rest: start, values_left: MAX_VALUES, section: "header" };
    // The magic, the version, and the counts of tensors and keys.
    reader.take(MAGIC.len() + size_of::<u32>() + 2 * size_of::<u64>())?;
    let (key, kind) = (reader.string()?, reader.u32()?);
    Ok((key, reader.value(kind, 0)?))
}

/// Two layouts share Q2_0's id. The one with longer blocks is smaller, which the offsets show.
fn settle_q2_0(tensors: &mut [Declared], data_bytes: usize) {
    tensors.sort_by_key(|tensor| tensor.offset);
    let ends = tensors.iter().skip(1).map(|next| next.offset).chain([data_bytes]);
    let is_short = |(tensor, end): (&Declared, usize)| {
        tensor.encoding == Encoding::Q2_0
            && tensor.bytes() > Some(end.saturating_sub(tensor.offset))
    };
    // The last tensor may be short because the file was cut, so it decides only when it is alone.
    let count = tensors.iter().filter(|tensor| tensor.encoding == Encoding::Q2_0).count();
    let voters = if count > 1 { tensors.len() - 1 } else { tensors.len() };
    if tensors.iter().zip(ends).take(voters).any(is_short) {
        for tensor in tensors.iter_mut().filter(|tensor| tensor.encoding == Encoding::Q2_0) {
            tensor.encoding = Encoding::Q2_0_G128;
        }
    }
}

struct Declared {
    name: String,
    shape: Vec<usize>,
    encoding: Encoding,
    offset: usize,
}

impl Declared {
    /// The size of the blocks, if the shape is made of whole ones.
    fn bytes(&self) -> Option<usize> {
        let (weights, bytes) = self.encoding.block();
        let len = self.shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size))?;
        let whole_runs = self.encoding != Encoding::I2_S || len.is_multiple_of(128);
        let whole = self.shape.last().unwrap_or(&1).is_multiple_of(weights) && whole_runs;
        (len / weights).checked_mul(bytes).filter(|_| whole)
    }

    fn locate(self, data: &Bytes) -> Result<(String, Entry)> {
        let Self { name, shape, encoding, offset } = &self;
        let len = self.bytes().ok_or_else(|| {
            Error::Damaged(format!(
                "tensor `{name}` of shape {shape:?} cannot be of type {}",
                encoding.name()
            ))
        })?;
        let cut = || Error::Damaged(format!("tensor `{name}` runs past its end"));
        let bytes = data.slice(*offset, len).ok_or_else(cut)?;
        let mut scale = None;
        if *encoding == Encoding::I2_S {
            let trailer = data.slice(offset + len, I2_S_TRAILER_BYTES).ok_or_else(cut)?;
            scale = trailer.first_chunk().copied().map(f32::from_le_bytes);
        }
        Ok((
            self.name,
            Entry { encoding: Ok(self.encoding), shape: self.shape, bytes, scale, rotation: None },
        ))
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    values_left: usize,
    section: &'static str,
}

impl<'a> Reader<'a> {
    fn damaged(&self, problem: &str) -> Error {
        Error::Damaged(format!("its {} {problem}", self.section))
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| self.damaged("is cut short"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn count(&mut self, most: usize) -> Result<usize> {
        let count = u64::from_le_bytes(self.array()?);
        let plausible = usize::try_from(count).ok().filter(|&count| count <= most);
        plausible.ok_or_else(|| self.damaged(&format!("has an impossible count of {count}")))
    }

    fn string(&mut self) -> Result<String> {
        let len = self.count(usize::MAX)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    fn value(&mut self, kind: u32, nesting: usize) -> Result<Value> {
        // JSON has no infinity, which a token's score may be.
        let float = |value: f64| match value.is_nan() {
            true => Value::from("NaN"),
            false => value.clamp(f32::MIN.into(), f32::MAX.into()).into(),
        };
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => float(f32::from_le_bytes(self.array()?).into()),
            7 => (self.array()? != [0]).into(),
            8 => self.string()?.into(),
            9 if nesting < MAX_NESTING => {
                let (kind, len) = (self.u32()?, self.count(self.values_left)?);
                self.values_left -= len;
                (0..len).map(|_| self.value(kind, nesting + 1)).collect::<Result<_>>()?
            }
            9 => return Err(self.damaged("nests arrays too deeply")),
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => float(f64::from_le_bytes(self.array()?)),
            _ => return Err(self.damaged(&format!("has a value of unknown type {kind}"))),
        })
    }

    fn tensor(&mut self) -> Result<Declared> {
        let (name, dimensions) = (self.string()?, self.u32()?);
        if dimensions > MAX_DIMENSIONS {
            return Err(self.damaged(&format!("has a tensor of {dimensions} dimensions")));
        }
        let mut shape =
            (0..dimensions).map(|_| self.count(usize::MAX)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let encoding = encoding(self.u32()?).map_err(|kind| {
            let way_out = "choose a file of another type, such as Q4_K_M or Q8_0";
            Error::unsupported(format!("the type {kind} of tensor `{name}`"), way_out)
        })?;
        Ok(Declared { name, shape, encoding, offset: self.count(usize::MAX)? })
    }
}

/// The type with a GGML id, or the best name for one that cannot be read.
fn encoding(id: u32) -> Result<Encoding, String> {
    const UNSUPPORTED: [(u32, &str); 9] = [
        (9, "Q8_1"),
        (15, "Q8_K"),
        (24, "I8"),
        (25, "I16"),
        (26, "I32"),
        (27, "I64"),
        (28, "F64"),
        (40, "NVFP4"),
        (43, "F8_E4M3"),
    ];
    Ok(match id {
        0 => Encoding::F32,
        1 => Encoding::F16,
        2 => Encoding::Q4_0,
        3 => Encoding::Q4_1,
        6 => Encoding::Q5_0,
        7 => Encoding::Q5_1,
        8 => Encoding::Q8_0,
        10 => Encoding::Q2_K,
        11 => Encoding::Q3_K,
        12 => Encoding::Q4_K,
        13 => Encoding::Q5_K,
        14 => Encoding::Q6_K,
        16 => Encoding::IQ2_XXS,
        17 => Encoding::IQ2_XS,
        18 => Encoding::IQ3_XXS,
        19 => Encoding::IQ1_S,
        20 => Encoding::IQ4_NL,
        21 => Encoding::IQ3_S,
        22 => Encoding::IQ2_S,
        23 => Encoding::IQ4_XS,
        29 => Encoding::IQ1_M,
        30 => Encoding::BF16,
        34 => Encoding::TQ1_0,
        35 => Encoding::TQ2_0,
        36 => Encoding::I2_S,
        39 => Encoding::MXFP4,
        41 => Encoding::Q1_0,
        42 => Encoding::Q2_0,
        142 => Encoding::PQ2_0,
        143 => Encoding::PTQ1_0,
        _ => {
            let known = UNSUPPORTED.iter().find(|(known, _)| *known == id);
            return Err(known.map_or(id.to_string(), |(_, name)| format!("{name} ({id})")));
        }
    })
}
