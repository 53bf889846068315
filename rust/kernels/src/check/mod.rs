//! Every kernel against the plainest statement of its maths, in `f64`.
//!
//! The tests run these cases at random sizes, and `citric check` runs them on the user's CPU.

mod attention;
mod case;
mod delta;
mod matrix;
mod rows;

use citric_formats::{Format, Levels};
use fastrand::Rng;

use crate::attention::CacheType;
use crate::{Activation, Isa, Rounding};

pub use case::{Case, Outcome};
pub use matrix::random_row;

#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    Matrix(Option<Format>, Rounding),
    Attention(CacheType),
    Recurrence,
    Convolution,
    Signs,
    Nibbles,
    Round(Rounding),
    Norm,
    Rope,
    Rotation,
    Gate(Activation),
    SoftCap,
    Softmax,
}

impl Kernel {
    pub fn all() -> Vec<Self> {
        use Format::*;
        let token = Rounding::Token { floor: 1e-5 };
        let floats = [None, Some(1e-5)].map(|token_floor| Rounding::Float { token_floor });
        let ternary = [None, Some(32), Some(96), Some(128)].map(|group| Ternary { group });
        let linear = [Q4, Q5, Q8, Q4Min, Q5Min, Q2Affine, Q4Affine, Q5Affine, Q3, Q6];
        let tables = [Iq4, Fp4, Table4(Levels::Iq4), Table3(Levels::Iq2)];
        let formats = ternary.into_iter().chain(linear).chain(tables).chain([Qtea { salient: 37 }]);
        let mut all: Vec<_> =
            formats.map(|format| Self::Matrix(Some(format), Rounding::Blocks)).collect();
        all.extend([ternary[0], ternary[3], Q4].map(|format| Self::Matrix(Some(format), token)));
        all.extend(
            citric_formats::Trellis::ALL
                .map(|it| Self::Matrix(Some(Trellis(it)), Rounding::BoundedToken)),
        );
        let grouped = [ternary[0], ternary[3], Ternary128, Binary];
        all.extend(grouped.map(|format| Self::Matrix(Some(format), Rounding::Groups)));
        all.push(Self::Matrix(None, floats[0]));
        all.extend([CacheType::F32, CacheType::F16, CacheType::Int8].map(Self::Attention));
        all.extend([Rounding::Blocks, Rounding::Groups, token, floats[1]].map(Self::Round));
        all.extend(
            [Activation::Silu, Activation::GeluTanh, Activation::ReluSquared, Activation::Sigmoid]
                .map(Self::Gate),
        );
        all.extend([
            Self::Gate(Activation::Clamped { limit: 1.5, slope: 1.7, shift: 1.0 }),
            Self::Recurrence,
            Self::Convolution,
            Self::Signs,
            Self::Nibbles,
            Self::Norm,
            Self::Rope,
            Self::Rotation,
            Self::SoftCap,
            Self::Softmax,
        ]);
        all
    }

    pub fn name(self) -> String {
        let scale = |rounding| match rounding {
            Rounding::Blocks | Rounding::BlocksAndFloats(_) => "int8 blocks",
            Rounding::Groups => "int8 groups",
            Rounding::Token { .. } | Rounding::BoundedToken => "int8 tokens",
            Rounding::Float { .. } => "floats",
        };
        let name = match self {
            Self::Matrix(None, _) => "float matrix".to_owned(),
            Self::Matrix(Some(Format::Ternary { group }), rounding) => {
                let group = group.map_or("row".to_owned(), |group| group.to_string());
                format!("ternary matrix, a scale per {group}, by {}", scale(rounding))
            }
            Self::Matrix(Some(Format::Qtea { .. }), _) => "QTEA matrix".to_owned(),
            Self::Matrix(Some(Format::Trellis(trellis)), _) => {
                format!("trellis matrix of {} bits", trellis.bits())
            }
            Self::Matrix(Some(format), rounding) => {
                format!("{format:?} matrix by {}", scale(rounding))
            }
            Self::Attention(cache_type) => format!("attention over {cache_type:?}"),
            Self::Round(rounding) => format!("rounding to {}", scale(rounding)),
            Self::Gate(Activation::Clamped { .. }) => "clamped silu".to_owned(),
            Self::Gate(activation) => format!("{activation:?}"),
            other => format!("{other:?}"),
        };
        name.to_lowercase()
    }

    /// The largest [`Outcome::error`] of a correct kernel.
    pub fn tolerance(self) -> f32 {
        match self {
            // These round on purpose: the tables' entries have five bits.
            Self::Signs => 0.1,
            Self::Attention(CacheType::Int8) => 0.03,
            Self::Attention(CacheType::F16) => 2e-3,
            Self::Matrix(..) | Self::Attention(_) | Self::Recurrence => 2e-5,
            _ => 2e-6,
        }
    }

    pub fn run(self, isa: Isa, case: Case) -> Outcome {
        let rng = &mut Rng::with_seed(case.seed);
        match self {
            Self::Matrix(format, rounding) => matrix::product(isa, format, rounding, case, rng),
            Self::Signs => matrix::signs(isa, case, rng),
            Self::Nibbles => matrix::nibbles(isa, case, rng),
            Self::Round(rounding) => matrix::rounding(isa, rounding, case, rng),
            Self::Attention(cache_type) => attention::attend(isa, cache_type, case, rng),
            Self::Recurrence => delta::recurrence(isa, case, rng),
            Self::Convolution => rows::convolution(isa, case, rng),
            Self::Norm => rows::norm(isa, case, rng),
            Self::Rope => rows::rope(isa, case, rng),
            Self::Rotation => rows::rotation(isa, case, rng),
            Self::Gate(activation) => rows::gate(isa, activation, case, rng),
            Self::SoftCap => rows::soft_cap(isa, case, rng),
            Self::Softmax => rows::softmax(isa, case, rng),
        }
    }
}

pub struct KernelCheck {
    pub isa: &'static str,
    pub kernel: String,
    pub error: f32,
    pub tolerance: f32,
}

/// The worst error of each kernel that this CPU can run, over a few awkward sizes.
pub fn kernels() -> Vec<KernelCheck> {
    let cases = [(33, 1100, 1, false), (70, 300, 11, false), (40, 1100, 7, true)]
        .map(|(rows, cols, tokens, extreme)| Case { rows, cols, tokens, extreme, seed: 1 });
    let check = |isa: Isa, kernel: Kernel| KernelCheck {
        isa: isa.name(),
        kernel: kernel.name(),
        error: cases.iter().map(|&case| kernel.run(isa, case).error()).fold(0.0, f32::max),
        tolerance: kernel.tolerance(),
    };
    let all = |isa| Kernel::all().into_iter().map(move |kernel| check(isa, kernel));
    Isa::available().into_iter().flat_map(all).collect()
}

#[cfg(test)]
mod tests;
