//! Choosing an instruction set at run time.

#[cfg(target_arch = "aarch64")]
use crate::arch::Neon;
use crate::arch::Scalar;
#[cfg(target_arch = "x86_64")]
use crate::arch::{Avx2, Avx512, dot};
use crate::simd::Simd;

/// An instruction set that this CPU has. Holding one is the proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Backend);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backend {
    Scalar(Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<dot::Pairs>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<dot::Vex>),
    #[cfg(target_arch = "x86_64")]
    AvxVnniEvex(Avx2<dot::Evex>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

/// Evaluates `$body` with `$s` bound to the backend of `$isa`, and its instructions enabled.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa.0 {
            $crate::isa::Backend::Scalar($s) => enable!($s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Backend::Avx2($s) => enable!($s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Backend::AvxVnni($s) => enable!($s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Backend::AvxVnniEvex($s) => enable!($s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Backend::Avx512($s) => enable!($s, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Backend::Neon($s) => enable!($s, $body),
        }
    };
}

/// Compiles `$body` as a function of its own that may use the instructions of `$s`.
macro_rules! enable {
    ($s:ident, $body:expr) => {
        $crate::simd::Simd::enable(
            $s,
            #[inline(always)]
            move || $body,
        )
    };
}

#[derive(Debug, thiserror::Error)]
#[error(
    "CITRIC_ISA is {wanted:?}, but the kernels that run on this CPU are {available}; choose one of those or unset it"
)]
pub struct IsaError {
    wanted: String,
    available: String,
}

impl Isa {
    /// The reference, which runs everywhere.
    pub const SCALAR: Self = Self(Backend::Scalar(Scalar));

    /// What this CPU can run, slowest first.
    pub fn available() -> Vec<Self> {
        let backends = [
            Some(Backend::Scalar(Scalar)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Backend::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Backend::AvxVnni).or(Avx2::detect().map(Backend::AvxVnniEvex)),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Backend::Avx512),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Backend::Neon),
        ];
        backends.into_iter().flatten().map(Self).collect()
    }

    /// The set that `CITRIC_ISA` names, or else the fastest.
    pub fn from_env() -> Result<Self, IsaError> {
        match std::env::var_os("CITRIC_ISA").filter(|name| !name.is_empty()) {
            Some(name) => Self::named(&name.to_string_lossy()),
            None => Ok(Self::available().pop().unwrap_or(Self::SCALAR)),
        }
    }

    pub fn named(name: &str) -> Result<Self, IsaError> {
        let available = Self::available();
        let found = available.iter().find(|isa| isa.name().eq_ignore_ascii_case(name.trim()));
        found.copied().ok_or_else(|| IsaError {
            wanted: name.to_owned(),
            available: available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", "),
        })
    }

    /// Calls `body` where the compiler may vectorise it with these instructions. Only what is
    /// inlined into it gains, so mark the closure `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorized<R>(self, body: impl FnOnce() -> R) -> R {
        dispatch!(self, |s| body())
    }

    /// Hints that `bytes` will soon be read.
    pub fn prefetch(self, bytes: &[u8]) {
        let lines = bytes.iter().step_by(64).chain(bytes.last());
        dispatch!(self, |s| lines.for_each(|byte| s.prefetch(byte)))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Backend::Scalar(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Backend::AvxVnni(_) | Backend::AvxVnniEvex(_) => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Backend::Neon(_) => "neon",
        }
    }
}
