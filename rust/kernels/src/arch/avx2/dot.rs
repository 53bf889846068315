//! The three ways in which a CPU with 256-bit vectors multiplies bytes.

use std::arch::x86_64::*;

pub trait Dot: Copy {
    /// See [`Simd::NARROW_SUMS`](crate::simd::Simd::NARROW_SUMS).
    const NARROW_SUMS: bool;

    /// Whether the CPU has what this needs besides AVX2.
    fn detect() -> Option<Self>;

    /// Calls `body` in a function that is compiled for AVX2 and this dot product.
    ///
    /// # Safety
    /// The CPU has AVX2, FMA and F16C.
    unsafe fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    /// Adds to `sums` the products of each lane's four `unsigned` and four `signed` bytes.
    ///
    /// # Safety
    /// The CPU has AVX2.
    unsafe fn add(self, sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i;
}

macro_rules! dots {
    ($($(#[$doc:meta])* $name:ident: $features:literal, $found:expr, narrow: $narrow:literal, $add:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(());

        impl Dot for $name {
            const NARROW_SUMS: bool = $narrow;

            fn detect() -> Option<Self> {
                $found.then_some(Self(()))
            }

            #[inline(always)]
            unsafe fn enable<R>(self, body: impl FnOnce() -> R) -> R {
                #[inline(never)]
                #[target_feature(enable = $features)]
                fn with_features<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: `self` and the caller vouch for the features between them.
                unsafe { with_features(body) }
            }

            #[inline(always)]
            unsafe fn add(self, sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
                // SAFETY: as above.
                unsafe { $add(sums, unsigned, signed) }
            }
        }
    )*};
}

dots! {
    /// AVX2 alone, which adds products in pairs.
    Pairs: "avx2,fma,f16c", true, narrow: true, add_pairs;

    /// AVX-VNNI: Alder Lake and later.
    Vex: "avx2,fma,f16c,avxvnni", is_x86_feature_detected!("avxvnni"),
        narrow: false, _mm256_dpbusd_avx_epi32;

    /// The same instruction as AVX-512 encodes it, for Cascade Lake and Cooper Lake.
    Evex: "avx2,fma,f16c,avx512vl,avx512vnni",
        is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512vnni"),
        narrow: false, _mm256_dpbusd_epi32;
}

#[inline]
#[target_feature(enable = "avx2")]
fn add_pairs(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
    _mm256_add_epi16(sums, _mm256_maddubs_epi16(unsigned, signed))
}
