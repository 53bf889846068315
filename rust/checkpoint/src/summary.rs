//! What a checkpoint holds and what loading it takes, worked out from its headers.

use std::collections::BTreeMap;

use citric_formats::{BLOCK, Format, SUPER_BLOCK};
use serde::Serialize;

use crate::pack::{self, Policy};
use crate::read::source::MappedFile;
use crate::tensor::encoding::Encoding;
use crate::{Config, Precision, Role, Tensor, Weights};

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub architecture: String,
    /// A tied head counts once.
    pub parameters: u64,
    pub file_bytes: u64,
    /// The types of the matrices and tables, largest share first.
    pub types: Vec<StoredType>,
    /// The stored types that take more bits in memory than in the file.
    pub widened: Vec<String>,
    /// The matrices and the head in memory. Tables stay mapped and are not counted.
    pub memory_bytes: u64,
    /// The head's part of that.
    pub head_bytes: u64,
    /// Of the decoder's matrices once packed, scales included.
    pub bits_per_weight: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct StoredType {
    pub name: String,
    pub tensors: usize,
    pub bytes: u64,
    /// What the type is widened to, if it is.
    pub widened_to: Option<&'static str>,
}

pub(crate) fn summarize(
    config: &Config,
    stored: &Weights<Tensor>,
    parameters: usize,
    files: &[MappedFile],
    policy: Policy,
) -> Summary {
    let matrices = stored.matrices();
    // Only reading every value proves floats ternary. One row is a good guide.
    let in_a_layer = matrices.iter().find(|(role, _)| role.layer().is_some());
    let (_, probe) = in_a_layer.expect("a model has at least one layer");
    let float_format = match policy.masters {
        true => Some(Format::Ternary { group: None }),
        false if probe.encoding().is_float() => pack::ternary::format_of_rows(probe, 0..1),
        false => None,
    };
    probe.release();
    let format = |role: Role, tensor: &Tensor| match policy.target(role, tensor) {
        _ if policy.precision == Precision::F32 => None,
        Some(target) if role != Role::Head && tensor.encoding().is_float() => {
            float_format.or(Some(target))
        }
        target => target.or(tensor.format()),
    };

    let mut types = BTreeMap::new();
    let mut count = |tensor: &Tensor, format: Option<Format>| {
        let name = tensor.encoding().name();
        let entry = types.entry(name.clone()).or_insert(StoredType {
            name,
            tensors: 0,
            bytes: 0,
            widened_to: None,
        });
        entry.tensors += 1;
        entry.bytes += tensor.stored_bytes() as u64;
        let grows = |&format: &Format| memory_bytes(tensor, Some(format)) > tensor.stored_bytes();
        let widened = format.filter(|_| tensor.encoding().is_widened()).filter(grows);
        entry.widened_to = entry.widened_to.or(widened.map(describe));
    };
    let head_format = format(Role::Head, &stored.head);
    count(&stored.head, head_format);
    if stored.embedding.name() != stored.head.name() {
        count(&stored.embedding, None);
    }
    if let Some(per_layer) = &stored.per_layer {
        count(&per_layer.table, None);
    }
    let (mut memory, mut packed_bytes, mut weights) =
        (memory_bytes(&stored.head, head_format), 0, 0);
    for &(role, ref tensor) in &matrices {
        let format = format(role, tensor);
        count(tensor, format);
        memory += memory_bytes(tensor, format);
        weights += tensor.len();
        packed_bytes += match format {
            Some(format) if policy.target(role, tensor).is_some() => {
                pack::packed_bytes(tensor, format)
            }
            Some(format) if tensor.encoding() == Encoding::Trit8 => {
                pack::packed_bytes(tensor, format)
            }
            _ => tensor.stored_bytes(),
        };
    }
    let mut types: Vec<_> = types.into_values().collect();
    types.sort_by_key(|stored| std::cmp::Reverse(stored.bytes));
    Summary {
        architecture: config.architecture.clone(),
        parameters: parameters as u64,
        file_bytes: files.iter().map(|file| file.bytes.len() as u64).sum(),
        widened: types.iter().filter(|t| t.widened_to.is_some()).map(|t| t.name.clone()).collect(),
        types,
        memory_bytes: memory as u64,
        head_bytes: memory_bytes(&stored.head, head_format) as u64,
        bits_per_weight: 8.0 * packed_bytes as f64 / weights as f64,
    }
}

fn describe(format: Format) -> &'static str {
    match format {
        Format::Ternary { .. } | Format::Qtea { .. } => "ternary",
        Format::Q4 | Format::Q4Affine => "4 bits",
        Format::Q5 | Format::Q5Affine => "5 bits",
        Format::Q6 => "6 bits",
        Format::Q8 => "8 bits",
    }
}

/// Ternary codes are taken at two bits, the wider of their layouts.
fn memory_bytes(tensor: &Tensor, format: Option<Format>) -> usize {
    let cols = tensor.coded_cols().next_multiple_of(BLOCK);
    let Some(format) = format else {
        return tensor.rows() * Encoding::F32.row_bytes(tensor.cols());
    };
    let code_bits = (format.max_code().ilog2() + 1) as usize;
    let scale_bytes = match format {
        Format::Ternary { .. } => 4 * cols.div_ceil(format.scale_span(cols)),
        Format::Q4 | Format::Q5 | Format::Q8 => 2 * cols / BLOCK,
        Format::Q4Affine | Format::Q5Affine => 20 * cols / SUPER_BLOCK,
        Format::Qtea { salient } => 8 * cols.div_ceil(format.scale_span(cols)) + salient,
        Format::Q6 => 18 * cols / SUPER_BLOCK,
    };
    tensor.rows() * (cols * code_bits / 8 + scale_bytes)
}
