//! AVX-512 with VNNI, VBMI and GFNI: Ice Lake, Zen 4 and later.

mod trit5;

use std::arch::x86_64::*;

use half::f16;

use super::intrinsics::intrinsics;
use crate::simd::Simd;

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let supported = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("gfni");
        supported.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const NARROW_SUMS: bool = false;
    const TILE_TOKENS: usize = 8;
    const REGISTERS: usize = 32;
    const READ_AHEAD: usize = 4096;

    type F = __m512;
    type W = __m512i;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,gfni")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only where `detect` found these features.
        unsafe { with_avx512(body) }
    }

    intrinsics! {
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        // Far ahead and into the L2 cache: 5 to 15% faster on Zen 4 than the default.
        fn prefetch_weights(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }

        unsafe fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        unsafe fn load_f16(from: *const f16) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        unsafe fn load_i8(from: *const i8) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        }
        // By way of f16, as on AVX2.
        unsafe fn load_e4m3(from: *const u8) -> __m512 {
            let moved = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let halves = _mm256_and_si256(moved, _mm256_set1_epi16(!0x4000));
            _mm512_mul_ps(_mm512_cvtph_ps(halves), _mm512_set1_ps(256.0))
        }
        unsafe fn load_words(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        unsafe fn store(to: *mut f32, x: __m512) { _mm512_storeu_ps(to, x) }
        unsafe fn store_f16(to: *mut f16, x: __m512) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<NEAREST>(x))
        }
        unsafe fn store_i8(to: *mut i8, x: __m512) {
            _mm_storeu_si128(to.cast(), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)))
        }
        unsafe fn store_words(to: *mut u8, x: __m512i) { _mm512_storeu_si512(to.cast(), x) }

        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn abs(x: __m512) -> __m512 { _mm512_abs_ps(x) }
        fn round(x: __m512) -> __m512 { _mm512_roundscale_ps::<NEAREST>(x) }
        fn pow2(n: __m512) -> __m512 {
            let exponent = _mm512_add_epi32(_mm512_cvtps_epi32(n), _mm512_set1_epi32(127));
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(exponent))
        }
        fn sum_lanes(x: __m512) -> f32 { _mm512_reduce_add_ps(x) }
        fn max_lanes(x: __m512) -> f32 { _mm512_reduce_max_ps(x) }
        fn swap_lanes(x: __m512, distance: usize) -> __m512 {
            match distance {
                1 => _mm512_permute_ps::<0b10_11_00_01>(x),
                2 => _mm512_permute_ps::<0b01_00_11_10>(x),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(x, x),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(x, x),
            }
        }

        fn splat_word(x: u32) -> __m512i { _mm512_set1_epi32(x as i32) }
        fn first_word(x: __m512i) -> u32 { _mm512_cvtsi512_si32(x) as u32 }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(x: __m512i, bits: u32) -> __m512i {
            _mm512_sll_epi32(x, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(x: __m512i, bits: u32) -> __m512i {
            _mm512_srl_epi32(x, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right_signed(x: __m512i, bits: u32) -> __m512i {
            _mm512_sra_epi32(x, _mm_cvtsi32_si128(bits as i32))
        }
        fn add_words(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn to_float(x: __m512i) -> __m512 { _mm512_cvtepi32_ps(x) }

        fn select_bits(mask: u32, a: __m512i, b: __m512i) -> __m512i {
            _mm512_ternarylogic_epi32::<0xca>(_mm512_set1_epi32(mask as i32), a, b)
        }
        fn look_up(table: &[u8; 16], indices: __m512i) -> __m512i {
            _mm512_permutexvar_epi8(indices, _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())))
        }
        // One load serves four tables. On Zen 4, broadcasting each costs as much as its look-up.
        fn add_entries(sums: __m512i, tables: &[[u8; 16]; 4], which: usize, indices: __m512i) -> __m512i {
            let places = _mm512_or_si512(indices, _mm512_set1_epi8(16 * which as i8));
            _mm512_add_epi8(sums, _mm512_permutexvar_epi8(places, _mm512_loadu_si512(tables.as_ptr().cast())))
        }

        fn sub_sums(a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi32(a, b) }
        fn scale_sums(sums: __m512i, factor: i16) -> __m512i {
            _mm512_mullo_epi32(sums, _mm512_set1_epi32(factor.into()))
        }
        fn dot(sums: __m512i, codes: __m512i, inputs: __m512i) -> __m512i {
            keep_order(_mm512_dpbusd_epi32(sums, codes, inputs))
        }
    }

    #[inline(always)]
    fn look_up_wide(
        self,
        table: &[u8; 64],
        low: __m512i,
        fifth: (__m512i, u32),
        sixth: Option<(__m512i, u32)>,
    ) -> __m512i {
        let indices = self.wide_indices(low, fifth, sixth);
        // SAFETY: `self` proves that the CPU has the instructions, and the table is one vector.
        unsafe { _mm512_permutexvar_epi8(indices, self.load_words(table.as_ptr())) }
    }
}

/// Keeps dot products in the order of the source. The scheduler's own order spills registers.
#[inline]
#[target_feature(enable = "avx512f")]
fn keep_order(mut sums: __m512i) -> __m512i {
    // SAFETY: the assembly is a comment.
    unsafe {
        std::arch::asm!("/* {0} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags))
    };
    sums
}
