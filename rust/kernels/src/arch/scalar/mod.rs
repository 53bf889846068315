//! Plain Rust on small arrays: the reference, and the fallback for any CPU.

use std::array::from_fn;

use half::f16;

use crate::codes::{TernaryCodes, TwoBitTrits};
use crate::simd::Simd;

const LANES: usize = 4;
type F = [f32; LANES];
type W = [u32; LANES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar;

/// Defines methods of [`Simd`] from what they do in one lane.
macro_rules! lanewise {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty { $lane:expr })*) => {$(
        #[inline]
        fn $name(self, $($arg: $type),*) -> $result {
            from_fn(|lane| {
                $(let $arg = $arg[lane];)*
                $lane
            })
        }
    )*};
}

/// Defines the loads and stores of [`Simd`] from how they convert one element.
macro_rules! accessors {
    ($($load:ident, $store:ident: $pointee:ty, $stored:ty => $vector:ty, $up:expr, $down:expr;)*) => {$(
        #[inline]
        unsafe fn $load(self, from: *const $pointee) -> $vector {
            // SAFETY: the caller vouches for the pointer.
            unsafe { from.cast::<[$stored; LANES]>().read_unaligned() }.map($up)
        }

        #[inline]
        unsafe fn $store(self, to: *mut $pointee, x: $vector) {
            // SAFETY: the caller vouches for the pointer.
            unsafe { to.cast::<[$stored; LANES]>().write_unaligned(x.map($down)) }
        }
    )*};
}

impl TernaryCodes for Scalar {
    type Codes = TwoBitTrits;
}

impl Simd for Scalar {
    const LANES: usize = LANES;
    const NARROW_SUMS: bool = false;
    const TILE_TOKENS: usize = 1;

    type F = F;
    type W = W;

    #[inline(never)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline]
    fn prefetch(self, _: *const u8) {}

    #[inline]
    unsafe fn load_e4m3(self, from: *const u8) -> F {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<[u8; LANES]>().read() }.map(citric_formats::e4m3)
    }

    accessors! {
        load, store: f32, f32 => F, |x| x, |x| x;
        load_f16, store_f16: f16, f16 => F, f16::to_f32, f16::from_f32;
        load_i8, store_i8: i8, i8 => F, f32::from, |x: f32| x.round_ties_even() as i8;
        load_words, store_words: u8, u32 => W, |x| x, |x| x;
    }

    lanewise! {
        fn add(a: F, b: F) -> F { a + b }
        fn sub(a: F, b: F) -> F { a - b }
        fn mul(a: F, b: F) -> F { a * b }
        fn div(a: F, b: F) -> F { a / b }
        // Not fused: without the instruction, that would be a slow library call.
        fn mul_add(a: F, b: F, c: F) -> F { a * b + c }
        fn max(a: F, b: F) -> F { if a > b { a } else { b } }
        fn min(a: F, b: F) -> F { if a < b { a } else { b } }
        fn abs(x: F) -> F { x.abs() }
        fn round(x: F) -> F { x.round_ties_even() }
        fn pow2(n: F) -> F { f32::from_bits(((n as i32 + 127) as u32) << 23) }
        fn and(a: W, b: W) -> W { a & b }
        fn or(a: W, b: W) -> W { a | b }
        fn xor(a: W, b: W) -> W { a ^ b }
        fn add_words(a: W, b: W) -> W { a.wrapping_add(b) }
        fn sub_sums(a: W, b: W) -> W { a.wrapping_sub(b) }
        fn to_float(x: W) -> F { x as i32 as f32 }
        fn dot(sums: W, codes: W, inputs: W) -> W { sums.wrapping_add_signed(dot4(codes, inputs)) }
    }

    #[inline]
    fn splat(self, x: f32) -> F {
        [x; LANES]
    }

    #[inline]
    fn splat_word(self, x: u32) -> W {
        [x; LANES]
    }

    #[inline]
    fn first_word(self, x: W) -> u32 {
        x[0]
    }

    #[inline]
    fn scale_sums(self, sums: W, factor: i16) -> W {
        sums.map(|sum| sum.wrapping_mul(factor as u32))
    }

    #[inline]
    fn shift_left(self, x: W, bits: u32) -> W {
        x.map(|word| word << bits)
    }

    #[inline]
    fn shift_right(self, x: W, bits: u32) -> W {
        x.map(|word| word >> bits)
    }

    #[inline]
    fn shift_right_signed(self, x: W, bits: u32) -> W {
        x.map(|word| (word as i32 >> bits) as u32)
    }

    #[inline]
    fn look_up(self, table: &[u8; 16], indices: W) -> W {
        let entries = |word: u32| word.to_le_bytes().map(|index| table[usize::from(index % 16)]);
        indices.map(|word| u32::from_le_bytes(entries(word)))
    }

    #[inline]
    fn look_up_wide(self, table: &[u8; 64], low: W, fifth: (W, u32), sixth: Option<(W, u32)>) -> W {
        let entries = |word: u32| word.to_le_bytes().map(|index| table[usize::from(index % 64)]);
        self.wide_indices(low, fifth, sixth).map(|word| u32::from_le_bytes(entries(word)))
    }

    #[inline]
    fn add_entries(self, sums: W, tables: &[[u8; 16]; 4], which: usize, indices: W) -> W {
        self.add_words(sums, self.look_up(&tables[which], indices))
    }

    #[inline]
    fn sum_lanes(self, x: F) -> f32 {
        x.into_iter().sum()
    }

    #[inline]
    fn max_lanes(self, x: F) -> f32 {
        x.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline]
    fn swap_lanes(self, x: F, distance: usize) -> F {
        from_fn(|lane| x[lane ^ distance])
    }
}

#[inline]
fn dot4(codes: u32, inputs: u32) -> i32 {
    let (codes, inputs) = (codes.to_le_bytes(), inputs.to_le_bytes());
    (0..4).map(|i| i32::from(codes[i]) * i32::from(inputs[i] as i8)).sum()
}
