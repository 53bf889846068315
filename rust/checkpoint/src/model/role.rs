//! What a matrix does in the transformer, whatever its file calls it.

use std::fmt;

/// Prints as packed files name the matrix, such as `layers.3.up`. Those names must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Head,
    /// Projects a token's embedding to the input that each layer gets of its own.
    PerLayerInputs,
    /// Into a draft head's layers, and back out of them.
    DraftInput,
    DraftOutput,
    Layer {
        index: usize,
        projection: Projection,
    },
}

/// A matrix within a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Projection {
    Query,
    Key,
    Value,
    HeadGates,
    Output,
    ConvInput,
    ConvOutput,
    DeltaQkv,
    DeltaGate,
    DeltaBeta,
    DeltaAlpha,
    DeltaOutput,
    Gate,
    Up,
    Down,
    Router,
    /// With the expert's number, as are the next two.
    ExpertGate(usize),
    ExpertUp(usize),
    ExpertDown(usize),
    PerLayerGate,
    PerLayerOutput,
}

impl Role {
    /// The index of the layer that the matrix is in.
    pub fn layer(self) -> Option<usize> {
        match self {
            Self::Layer { index, .. } => Some(index),
            _ => None,
        }
    }

    pub fn projection(self) -> Option<Projection> {
        match self {
            Self::Layer { projection, .. } => Some(projection),
            _ => None,
        }
    }

    pub fn is_router(self) -> bool {
        self.projection() == Some(Projection::Router)
    }

    pub fn is_expert(self) -> bool {
        use Projection::{ExpertDown, ExpertGate, ExpertUp};
        matches!(self.projection(), Some(ExpertGate(_) | ExpertUp(_) | ExpertDown(_)))
    }

    /// Whether it is one of the small matrices that steer a layer, which conversion keeps at 8
    /// bits: those of the layers' own inputs, and of a recurrence's gates.
    pub fn is_auxiliary(self) -> bool {
        use Projection::{DeltaAlpha, DeltaBeta, PerLayerGate, PerLayerOutput};
        self == Self::PerLayerInputs
            || matches!(
                self.projection(),
                Some(PerLayerGate | PerLayerOutput | DeltaBeta | DeltaAlpha)
            )
    }

    /// Whether its results are added to the residual stream.
    pub fn writes_residual(self) -> bool {
        use Projection::{ConvOutput, DeltaOutput, Down, Output, PerLayerOutput};
        matches!(self.projection(), Some(Output | ConvOutput | DeltaOutput | Down | PerLayerOutput))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Head => f.write_str("head"),
            Self::PerLayerInputs => f.write_str("per_layer.projection"),
            Self::DraftInput => f.write_str("draft.input"),
            Self::DraftOutput => f.write_str("draft.output"),
            Self::Layer { index, projection } => write!(f, "layers.{index}.{projection}"),
        }
    }
}

impl fmt::Display for Projection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Query => "query",
            Self::Key => "key",
            Self::Value => "value",
            Self::HeadGates => "head_gates",
            Self::Output => "output",
            Self::ConvInput => "conv.input",
            Self::ConvOutput => "conv.output",
            Self::DeltaQkv => "delta.qkv",
            Self::DeltaGate => "delta.gate",
            Self::DeltaBeta => "delta.beta",
            Self::DeltaAlpha => "delta.alpha",
            Self::DeltaOutput => "delta.output",
            Self::Gate => "gate",
            Self::Up => "up",
            Self::Down => "down",
            Self::Router => "router",
            Self::ExpertGate(expert) => return write!(f, "experts.{expert}.gate"),
            Self::ExpertUp(expert) => return write!(f, "experts.{expert}.up"),
            Self::ExpertDown(expert) => return write!(f, "experts.{expert}.down"),
            Self::PerLayerGate => "per_layer.gate",
            Self::PerLayerOutput => "per_layer.projection",
        })
    }
}
