//! NEON with the dot-product extension: Apple silicon, Graviton 2 and later, Raspberry Pi 5.

use std::arch::aarch64::*;
use std::arch::asm;

use half::f16;

use super::intrinsics::intrinsics;
use crate::block::Block;
use crate::codes::{TernaryCodes, TwoBitTrits};
use crate::simd::Simd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

impl TernaryCodes for Neon {
    type Codes = TwoBitTrits;
}

impl Simd for Neon {
    const LANES: usize = 4;
    const NARROW_SUMS: bool = false;
    const SIGNED_BYTES: bool = true;
    const TILE_TOKENS: usize = 8;

    type F = float32x4_t;
    type W = uint32x4_t;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn with_dotprod<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` exists only where `detect` found this feature.
        unsafe { with_dotprod(body) }
    }

    intrinsics! {
        fn prefetch(address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }

        unsafe fn load(from: *const f32) -> float32x4_t { from.cast::<float32x4_t>().read_unaligned() }
        unsafe fn load_f16(from: *const f16) -> float32x4_t {
            from_halves(from.cast::<uint16x4_t>().read_unaligned())
        }
        unsafe fn load_i8(from: *const i8) -> float32x4_t { vcvtq_f32_s32(vmovl_s16(load_four(from))) }
        // By way of f16, as on AVX2.
        unsafe fn load_e4m3(from: *const u8) -> float32x4_t {
            let moved = vreinterpret_u16_s16(vshl_n_s16::<7>(load_four(from.cast())));
            vmulq_n_f32(from_halves(vand_u16(moved, vdup_n_u16(!0x4000))), 256.0)
        }
        unsafe fn load_words(from: *const u8) -> uint32x4_t { vreinterpretq_u32_u8(vld1q_u8(from)) }
        unsafe fn store(to: *mut f32, x: float32x4_t) { to.cast::<float32x4_t>().write_unaligned(x) }
        unsafe fn store_f16(to: *mut f16, x: float32x4_t) { to.cast::<uint16x4_t>().write_unaligned(to_halves(x)) }
        unsafe fn store_i8(to: *mut i8, x: float32x4_t) {
            let x = vqmovn_s32(vcvtnq_s32_f32(x));
            let bytes = vreinterpret_u32_s8(vqmovn_s16(vcombine_s16(x, x)));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(bytes))
        }
        unsafe fn store_words(to: *mut u8, x: uint32x4_t) { vst1q_u8(to, vreinterpretq_u8_u32(x)) }

        fn splat(x: f32) -> float32x4_t { vdupq_n_f32(x) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        // Arm's own maximum and minimum treat NaN in other ways.
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vbslq_f32(vcgtq_f32(a, b), a, b) }
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t { vbslq_f32(vcltq_f32(a, b), a, b) }
        fn abs(x: float32x4_t) -> float32x4_t { vabsq_f32(x) }
        fn round(x: float32x4_t) -> float32x4_t { vrndnq_f32(x) }
        fn pow2(n: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_s32(vshlq_n_s32::<23>(vaddq_s32(vcvtnq_s32_f32(n), vdupq_n_s32(127))))
        }
        fn sum_lanes(x: float32x4_t) -> f32 { vaddvq_f32(x) }
        fn max_lanes(x: float32x4_t) -> f32 { vmaxvq_f32(x) }
        fn swap_lanes(x: float32x4_t, distance: usize) -> float32x4_t {
            if distance == 1 { vrev64q_f32(x) } else { vextq_f32::<2>(x, x) }
        }

        fn splat_word(x: u32) -> uint32x4_t { vdupq_n_u32(x) }
        fn first_word(x: uint32x4_t) -> u32 { vgetq_lane_u32::<0>(x) }
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vandq_u32(a, b) }
        fn or(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vorrq_u32(a, b) }
        fn xor(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { veorq_u32(a, b) }
        fn shift_left(x: uint32x4_t, bits: u32) -> uint32x4_t { vshlq_u32(x, vdupq_n_s32(bits as i32)) }
        fn shift_right(x: uint32x4_t, bits: u32) -> uint32x4_t { vshlq_u32(x, vdupq_n_s32(-(bits as i32))) }
        fn shift_right_signed(x: uint32x4_t, bits: u32) -> uint32x4_t {
            vreinterpretq_u32_s32(vshlq_s32(vreinterpretq_s32_u32(x), vdupq_n_s32(-(bits as i32))))
        }
        fn add_words(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vaddq_u32(a, b) }
        fn to_float(x: uint32x4_t) -> float32x4_t { vcvtq_f32_s32(vreinterpretq_s32_u32(x)) }

        fn look_up(table: &[u8; 16], indices: uint32x4_t) -> uint32x4_t {
            let indices = vandq_u8(vreinterpretq_u8_u32(indices), vdupq_n_u8(15));
            vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), indices))
        }
        fn look_up_wide(table: &[u8; 64], low: uint32x4_t, fifth: (uint32x4_t, u32), sixth: Option<(uint32x4_t, u32)>) -> uint32x4_t {
            let indices = vreinterpretq_u8_u32(Self(()).wide_indices(low, fifth, sixth));
            let entries = match sixth {
                None => vqtbl2q_u8(vld1q_u8_x2(table.as_ptr()), vandq_u8(indices, vdupq_n_u8(31))),
                Some(_) => vqtbl4q_u8(vld1q_u8_x4(table.as_ptr()), vandq_u8(indices, vdupq_n_u8(63))),
            };
            vreinterpretq_u32_u8(entries)
        }
        fn add_entries(sums: uint32x4_t, tables: &[[u8; 16]; 4], which: usize, indices: uint32x4_t) -> uint32x4_t {
            let entries = vqtbl1q_u8(vld1q_u8(tables[which].as_ptr()), vreinterpretq_u8_u32(indices));
            vreinterpretq_u32_u8(vaddq_u8(vreinterpretq_u8_u32(sums), entries))
        }

        fn dot(sums: uint32x4_t, codes: uint32x4_t, inputs: uint32x4_t) -> uint32x4_t { sdot(sums, codes, inputs) }
        // One load serves four quads, since the instruction can pick its lane.
        fn dot_quad(sums: uint32x4_t, codes: uint32x4_t, inputs: &Block, quad: usize) -> uint32x4_t {
            let quads = vld1q_s8(inputs.values.as_chunks::<16>().0[quad / 4].as_ptr());
            match quad % 4 {
                0 => sdot_lane::<0>(sums, codes, quads),
                1 => sdot_lane::<1>(sums, codes, quads),
                2 => sdot_lane::<2>(sums, codes, quads),
                _ => sdot_lane::<3>(sums, codes, quads),
            }
        }
        fn dot_bytes(sums: uint32x4_t, codes: uint32x4_t, inputs: &Block, quad: usize) -> uint32x4_t {
            Self(()).dot_quad(sums, veorq_u32(codes, vdupq_n_u32(0x8080_8080)), inputs, quad)
        }
        fn sub_sums(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vsubq_u32(a, b) }
        fn scale_sums(sums: uint32x4_t, factor: i16) -> uint32x4_t { vmulq_n_u32(sums, factor as u32) }
    }
}

/// # Safety
/// `from` points to four bytes.
#[inline(always)]
unsafe fn load_four(from: *const i8) -> int16x4_t {
    // SAFETY: the caller's duty.
    unsafe {
        vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()))))
    }
}

// Stable Rust has no intrinsics for the instructions below.

#[inline(always)]
fn from_halves(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every Arm CPU has the instruction, which touches only its operands.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack))
    };
    floats
}

#[inline(always)]
fn to_halves(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: as above.
    unsafe {
        asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack))
    };
    halves
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only its operands.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags))
    };
    sums
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot_lane<const LANE: usize>(mut sums: uint32x4_t, a: uint32x4_t, b: int8x16_t) -> uint32x4_t {
    // SAFETY: as above.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sums, in(vreg) a, in(vreg) b, const LANE,
            options(pure, nomem, nostack, preserves_flags))
    };
    sums
}
