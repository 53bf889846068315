//! AVX2 with FMA and F16C: Haswell, Zen and later. With VNNI only the dot product differs.

pub mod dot;

use std::arch::x86_64::*;

use half::f16;

use super::intrinsics::intrinsics;
use crate::block::Block;
use crate::codes::{TernaryCodes, TwoBitTrits};
use crate::simd::Simd;
use dot::Dot;

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2<D>(D);

impl<D: Dot> Avx2<D> {
    pub fn detect() -> Option<Self> {
        let supported = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        D::detect().filter(|_| supported).map(Self)
    }
}

impl<D: Dot> TernaryCodes for Avx2<D> {
    /// Without a byte permute, taking trit5 apart costs more time than its smaller size saves.
    type Codes = TwoBitTrits;
}

impl<D: Dot> Simd for Avx2<D> {
    const LANES: usize = 8;
    const NARROW_SUMS: bool = D::NARROW_SUMS;
    const TILE_TOKENS: usize = 4;

    type F = __m256;
    type W = __m256i;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only where `detect` found these features.
        unsafe { self.0.enable(body) }
    }

    intrinsics! {
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        unsafe fn load(from: *const f32) -> __m256 { _mm256_loadu_ps(from) }
        unsafe fn load_f16(from: *const f16) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        unsafe fn load_i8(from: *const i8) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
        }
        // Moved up by seven bits, with its sign one further, a byte is an f16 of 1/256 its value.
        unsafe fn load_e4m3(from: *const u8) -> __m256 {
            let moved = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            let halves = _mm_and_si128(moved, _mm_set1_epi16(!0x4000));
            _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256.0))
        }
        unsafe fn load_words(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        unsafe fn store(to: *mut f32, x: __m256) { _mm256_storeu_ps(to, x) }
        unsafe fn store_f16(to: *mut f16, x: __m256) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x))
        }
        unsafe fn store_i8(to: *mut i8, x: __m256) {
            let x = _mm256_cvtps_epi32(x);
            let x = _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256::<1>(x));
            _mm_storel_epi64(to.cast(), _mm_packs_epi16(x, x))
        }
        unsafe fn store_words(to: *mut u8, x: __m256i) { _mm256_storeu_si256(to.cast(), x) }

        fn splat(x: f32) -> __m256 { _mm256_set1_ps(x) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn abs(x: __m256) -> __m256 { _mm256_andnot_ps(_mm256_set1_ps(-0.0), x) }
        fn round(x: __m256) -> __m256 { _mm256_round_ps::<NEAREST>(x) }
        fn pow2(n: __m256) -> __m256 {
            let exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(exponent))
        }
        fn sum_lanes(x: __m256) -> f32 {
            let x = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let x = _mm_add_ps(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)))
        }
        fn max_lanes(x: __m256) -> f32 {
            let x = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let x = _mm_max_ps(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)))
        }
        fn swap_lanes(x: __m256, distance: usize) -> __m256 {
            match distance {
                1 => _mm256_permute_ps::<0b10_11_00_01>(x),
                2 => _mm256_permute_ps::<0b01_00_11_10>(x),
                _ => _mm256_permute2f128_ps::<1>(x, x),
            }
        }

        fn splat_word(x: u32) -> __m256i { _mm256_set1_epi32(x as i32) }
        fn first_word(x: __m256i) -> u32 { _mm256_cvtsi256_si32(x) as u32 }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(x: __m256i, bits: u32) -> __m256i {
            _mm256_sll_epi32(x, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(x: __m256i, bits: u32) -> __m256i {
            _mm256_srl_epi32(x, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right_signed(x: __m256i, bits: u32) -> __m256i {
            _mm256_sra_epi32(x, _mm_cvtsi32_si128(bits as i32))
        }
        fn add_words(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn to_float(x: __m256i) -> __m256 { _mm256_cvtepi32_ps(x) }

        fn look_up(table: &[u8; 16], indices: __m256i) -> __m256i {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            _mm256_shuffle_epi8(table, _mm256_and_si256(indices, _mm256_set1_epi8(15)))
        }
        fn add_entries(sums: __m256i, tables: &[[u8; 16]; 4], which: usize, indices: __m256i) -> __m256i {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(tables[which].as_ptr().cast()));
            keep_order(_mm256_add_epi8(sums, _mm256_shuffle_epi8(table, indices)))
        }

        fn sub_sums(a: __m256i, b: __m256i) -> __m256i {
            if D::NARROW_SUMS { _mm256_sub_epi16(a, b) } else { _mm256_sub_epi32(a, b) }
        }
        fn scale_sums(sums: __m256i, factor: i16) -> __m256i {
            match D::NARROW_SUMS {
                true => _mm256_mullo_epi16(sums, _mm256_set1_epi16(factor)),
                false => _mm256_mullo_epi32(sums, _mm256_set1_epi32(factor.into())),
            }
        }
        fn widen(sums: __m256i) -> __m256i {
            if D::NARROW_SUMS { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) } else { sums }
        }
    }

    /// A shuffle has 16 entries, so the further bits choose among the results of two or four.
    #[inline(always)]
    fn look_up_wide(
        self,
        table: &[u8; 64],
        low: __m256i,
        fifth: (__m256i, u32),
        sixth: Option<(__m256i, u32)>,
    ) -> __m256i {
        let parts = table.as_chunks().0;
        let (first, second) = (self.look_up(&parts[0], low), self.look_up(&parts[1], low));
        let fifth = self.move_bits(fifth.0, fifth.1, 7);
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let lower = _mm256_blendv_epi8(first, second, fifth);
            let Some((sixth, at)) = sixth else { return lower };
            let (third, fourth) = (self.look_up(&parts[2], low), self.look_up(&parts[3], low));
            let upper = _mm256_blendv_epi8(third, fourth, fifth);
            _mm256_blendv_epi8(lower, upper, self.move_bits(sixth, at, 7))
        }
    }

    #[inline(always)]
    fn dot(self, sums: __m256i, codes: __m256i, inputs: __m256i) -> __m256i {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { keep_order(self.0.add(sums, codes, inputs)) }
    }

    #[inline(always)]
    fn dot_bytes(self, sums: __m256i, codes: __m256i, inputs: &Block, quad: usize) -> __m256i {
        if !D::NARROW_SUMS {
            return self.dot_quad(sums, codes, inputs, quad);
        }
        // Two products of full bytes would saturate, so the code's sign moves to the input.
        // SAFETY: as above.
        unsafe {
            let signed = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
            let inputs = _mm256_sign_epi8(self.splat_word(inputs.quad(quad)), signed);
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(signed), inputs);
            keep_order(_mm256_add_epi32(sums, self.widen(pairs)))
        }
    }
}

/// Hides a running sum from the optimiser, which would otherwise regroup the additions into a
/// tree, do all the multiplications first, and spill their results.
#[inline]
#[target_feature(enable = "avx2")]
fn keep_order(mut sums: __m256i) -> __m256i {
    // SAFETY: the assembly is a comment.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags))
    };
    sums
}
