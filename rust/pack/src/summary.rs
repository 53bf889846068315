//! What a checkpoint holds and what loading it takes, worked out from its headers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use citric_checkpoint::{Checkpoint, Encoding, Form, Role, Tensor};
use citric_formats::{Format, Trellis};
use citric_kernels::Isa;
use citric_kernels::matrix::{Layout, STRIP};
use serde::Serialize;

use crate::error::Result;
use crate::policy::{Policy, Precision};
use crate::sizes::{layout, packed_bytes};
use crate::ternary;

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
    /// The experts' part that a token does not read, on average.
    #[serde(skip)]
    pub unread_bytes: u64,
    /// The weights that a token meets in the decoder's matrices.
    #[serde(skip)]
    pub active_weights: u64,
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

/// What the files hold, and what loading them at `precision` for the kernels of `isa` would take.
pub fn summarize(checkpoint: &Checkpoint, precision: Precision, isa: Isa) -> Result<Summary> {
    let (stored, matrices) = (checkpoint.stored(), checkpoint.matrices());
    let policy = Policy::new(checkpoint, precision);
    let ternary_form = likely_ternary_form(policy, &matrices);
    let packed_form = |role: Role, tensor: &Tensor| {
        let may_be_ternary = role != Role::Head && tensor.encoding().is_float();
        let target = policy.target(role, tensor)?;
        Some(ternary_form.filter(|_| may_be_ternary).unwrap_or(target))
    };
    let layout_of = |role: Role, tensor: &Tensor| {
        let format = packed_form(role, tensor).map_or(tensor.likely_format(), Form::format);
        layout(tensor, format.filter(|_| precision != Precision::F32), isa)
    };

    let mut types = Types::default();
    let head = layout_of(Role::Head, &stored.head)?;
    types.count(&stored.head, Some(head));
    if stored.embedding.name() != stored.head.name() {
        types.count(&stored.embedding, None);
    }
    if let Some(per_layer) = &stored.per_layer {
        types.count(&per_layer.table, None);
    }
    let (mut memory_bytes, mut matrix_bytes, mut weights) = (head.bytes(), 0, 0);
    let (mut unread_bytes, mut active_weights) = (0.0, 0.0);
    for &(role, ref tensor) in &matrices {
        let layout = layout_of(role, tensor)?;
        types.count(tensor, Some(layout));
        memory_bytes += layout.bytes();
        weights += tensor.rows() * tensor.cols();
        let share = checkpoint.config().share_of_tokens(role);
        unread_bytes += (1.0 - share) * layout.bytes() as f64;
        active_weights += share * (tensor.rows() * tensor.cols()) as f64;
        matrix_bytes += match (packed_form(role, tensor), layout.format()) {
            (Some(form), _) => packed_bytes(tensor, form),
            // A byte for each trit says nothing of the model's size.
            (None, Some(Format::Ternary { group })) if tensor.encoding() == Encoding::Trit8 => {
                packed_bytes(tensor, Form::Ternary { group })
            }
            (None, _) => tensor.stored_bytes(),
        };
    }
    let mut types: Vec<_> = types.0.into_values().collect();
    types.sort_by_key(|stored| Reverse(stored.bytes));
    Ok(Summary {
        architecture: checkpoint.config().architecture.clone(),
        parameters: checkpoint.parameters() as u64,
        file_bytes: checkpoint.file_bytes() as u64,
        widened: types.iter().filter(|t| t.widened_to.is_some()).map(|t| t.name.clone()).collect(),
        types,
        memory_bytes: memory_bytes as u64,
        head_bytes: head.bytes() as u64,
        unread_bytes: unread_bytes.round() as u64,
        active_weights: active_weights.round() as u64,
        bits_per_weight: 8.0 * matrix_bytes as f64 / weights as f64,
    })
}

/// Only reading every value proves floats ternary. The first layer's first row is a good guide.
fn likely_ternary_form(policy: Policy, matrices: &[(Role, Tensor)]) -> Option<Form> {
    let (role, probe) = matrices.iter().find(|(role, _)| role.layer().is_some())?;
    if policy.is_master(*role) {
        return Some(Form::Ternary { group: None });
    }
    let form = probe.encoding().is_float().then(|| ternary::form_of_first_row(probe));
    probe.release();
    form?
}

/// The stored types by name.
#[derive(Default)]
struct Types(BTreeMap<String, StoredType>);

impl Types {
    /// `layout` is `None` for a table, which stays in its file.
    fn count(&mut self, tensor: &Tensor, layout: Option<Layout>) {
        let name = tensor.encoding().name();
        let new = StoredType { name: name.clone(), tensors: 0, bytes: 0, widened_to: None };
        let stored = self.0.entry(name).or_insert(new);
        stored.tensors += 1;
        stored.bytes += tensor.stored_bytes() as u64;
        // Row for row, since padding to whole strips widens no weight.
        let grows = |layout: &Layout| {
            layout.bytes() / (layout.strips() * STRIP) > tensor.stored_bytes() / tensor.rows()
        };
        let widened = layout.filter(|_| tensor.encoding().is_widened()).filter(grows);
        stored.widened_to = stored.widened_to.or(widened.and_then(|it| it.format()).map(describe));
    }
}

fn describe(format: Format) -> &'static str {
    match format {
        Format::Binary => "1 bit",
        Format::Ternary { .. } | Format::Ternary128 | Format::Qtea { .. } => "ternary",
        Format::Q2Affine | Format::Trellis(Trellis::Bits2) => "2 bits",
        Format::Q3 | Format::Table3(_) | Format::Trellis(Trellis::Bits3) => "3 bits",
        Format::Q4 | Format::Q4Min | Format::Q4Affine | Format::Trellis(Trellis::Bits4) => "4 bits",
        Format::Iq4 | Format::Fp4 | Format::Table4(_) => "4 bits",
        Format::Q5 | Format::Q5Min | Format::Q5Affine | Format::Trellis(Trellis::Bits5) => "5 bits",
        Format::Q6 => "6 bits",
        Format::Q8 => "8 bits",
    }
}
