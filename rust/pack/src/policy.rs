//! Decides what becomes of each matrix.

use citric_checkpoint::{Checkpoint, DraftHeadKind, Form, Projection, Role, Tensor};
use citric_formats::Format;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Quantised matrices keep their values. Floats become ternary if they are, or else 4-bit.
    #[default]
    Auto,
    /// As `Auto`, but matrices quantised to more than 4 bits are narrowed too.
    Q4,
    /// As `Auto`, but floats become 8-bit.
    Q8,
    /// Nothing is packed or rounded.
    F32,
}

impl Precision {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Q4 => "q4",
            Self::Q8 => "q8",
            Self::F32 => "f32",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Policy {
    precision: Precision,
    has_master_weights: bool,
    has_sensitive_outputs: bool,
    /// The file is quantised, so any floats in it were left on purpose.
    is_quantized: bool,
    /// Whether it is a draft head that never multiplies by the whole of a head of its own.
    skips_head: bool,
}

impl Policy {
    pub fn new(checkpoint: &Checkpoint, precision: Precision) -> Self {
        let matrices = checkpoint.matrices();
        Self {
            precision,
            has_master_weights: checkpoint.has_master_weights(),
            has_sensitive_outputs: checkpoint.has_sensitive_outputs(),
            is_quantized: matrices.iter().any(|(_, tensor)| !tensor.encoding().is_float()),
            skips_head: checkpoint.config().draft_head.is_some_and(|kind| {
                !matches!(kind, DraftHeadKind::Assistant { clusters: None, .. })
            }),
        }
    }

    /// The form to pack a matrix in unless it proves ternary, or `None` to use it as it is.
    pub fn target(self, role: Role, tensor: &Tensor) -> Option<Form> {
        let narrow = !self.needs_8_bits(role)
            && match self.precision {
                Precision::Auto => !self.is_quantized,
                Precision::Q4 => true,
                Precision::Q8 | Precision::F32 => false,
            };
        match tensor.format() {
            _ if self.precision == Precision::F32 || role.is_router() => None,
            _ if role == Role::Head && self.skips_head => None,
            Some(format) if narrow && format.max_code() > Format::Q4.max_code() => Some(Form::Q4_0),
            Some(_) => None,
            None => Some(if narrow { Form::Q4_0 } else { Form::Q8_0 }),
        }
    }

    /// Whether the matrix holds BitNet's master weights, which stand for their ternary rounding.
    pub fn is_master(self, role: Role) -> bool {
        self.has_master_weights && role != Role::Head && !role.is_router()
    }

    /// Every projection is listed, so that a new one cannot become 4-bit unnoticed.
    fn needs_8_bits(self, role: Role) -> bool {
        use Projection::*;
        match role {
            Role::Head | Role::DraftInput | Role::DraftOutput => true,
            Role::PerLayerInputs => self.has_sensitive_outputs,
            Role::Layer { projection, .. } => match projection {
                Down | PerLayerOutput => self.has_sensitive_outputs,
                DeltaBeta | DeltaAlpha | HeadGates | Router => true,
                DeltaQkv | DeltaGate | DeltaOutput | ConvInput | ConvOutput => false,
                ExpertGate(_) | ExpertUp(_) | ExpertDown(_) => false,
                Query | Key | Value | Output | Gate | Up | PerLayerGate => false,
            },
        }
    }
}
