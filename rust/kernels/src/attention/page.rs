//! One KV head's keys and values for a page of positions.
//!
//! Keys have a position in each lane, and values a dimension, so nothing is summed across lanes.
//! `width` is `head_dim`, padded.
//!
//! ```text
//! floats  keys    [head_dim][32]
//!         values  [32][width]
//! int8    keys    [width / 4][32][4]           four dimensions a lane, each plus 128
//!         scales  [2][32] f32                  of each key and each value
//!         values  [width / 32][8][32][4]       four positions a lane
//! ```

use bytemuck::Pod;
use citric_formats::BLOCK;
use half::f16;

use crate::Isa;
use crate::elementwise::max_magnitude;
use crate::inputs::{TINY, int8_factor};
use crate::simd::{MAX_LANES, Simd};

pub const PAGE_TOKENS: usize = 32;
const SCALE_BYTES: usize = 2 * PAGE_TOKENS * size_of::<f32>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheType {
    F32,
    F16,
    Int8,
}

/// A float in the cache.
pub(super) trait Element: Pod {
    /// # Safety
    /// `from` is valid for reading `S::LANES` elements.
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::F;

    /// # Safety
    /// `to` is valid for writing `S::LANES` elements.
    unsafe fn store<S: Simd>(s: S, to: *mut Self, x: S::F);
}

impl Element for f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::F {
        // SAFETY: the caller's duty.
        unsafe { s.load(from) }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(s: S, to: *mut Self, x: S::F) {
        // SAFETY: the caller's duty.
        unsafe { s.store(to, x) }
    }
}

impl Element for f16 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::F {
        // SAFETY: the caller's duty.
        unsafe { s.load_f16(from) }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(s: S, to: *mut Self, x: S::F) {
        let limit = f16::MAX.to_f32_const();
        // SAFETY: the caller's duty.
        unsafe { s.store_f16(to, s.max(s.splat(-limit), s.min(s.splat(limit), x))) }
    }
}

/// The shape of one KV head's page.
#[derive(Clone, Copy, Debug)]
pub struct HeadLayout {
    pub isa: Isa,
    pub cache_type: CacheType,
    pub head_dim: usize,
}

impl HeadLayout {
    #[inline]
    pub(super) fn width(&self) -> usize {
        match self.cache_type {
            CacheType::Int8 => self.head_dim.next_multiple_of(BLOCK),
            _ => self.head_dim.next_multiple_of(MAX_LANES),
        }
    }

    /// Floats in one query's *state*: its weighted sum of values so far, then the largest score,
    /// then the sum of the weights, which are relative to that score.
    #[inline]
    pub fn state_len(&self) -> usize {
        self.width() + MAX_LANES
    }

    #[inline]
    fn element_bytes(&self) -> usize {
        match self.cache_type {
            CacheType::F32 => 4,
            CacheType::F16 => 2,
            CacheType::Int8 => 1,
        }
    }

    #[inline]
    pub(super) fn values_start(&self) -> usize {
        match self.cache_type {
            CacheType::Int8 => PAGE_TOKENS * self.width() + SCALE_BYTES,
            _ => PAGE_TOKENS * self.head_dim * self.element_bytes(),
        }
    }

    pub fn page_bytes(&self) -> usize {
        self.values_start() + PAGE_TOKENS * self.width() * self.element_bytes()
    }

    /// Of an int8 page.
    #[inline]
    pub(super) fn scales<'a>(&self, page: &'a [u8]) -> &'a [u8] {
        &page[PAGE_TOKENS * self.width()..][..SCALE_BYTES]
    }

    /// Stores a key and a value at position `slot` of a page, which is aligned for `f32`.
    pub fn store(&self, page: &mut [u8], slot: usize, key: &[f32], value: &[f32]) {
        assert!(slot < PAGE_TOKENS && key.len() == self.head_dim && value.len() == self.head_dim);
        let (keys, values) = page.split_at_mut(self.values_start());
        dispatch!(self.isa, |s| match self.cache_type {
            CacheType::F32 => self.store_floats::<_, f32>(s, [keys, values], slot, [key, value]),
            CacheType::F16 => self.store_floats::<_, f16>(s, [keys, values], slot, [key, value]),
            CacheType::Int8 => self.store_integers(s, [keys, values], slot, [key, value]),
        })
    }

    #[inline(always)]
    fn store_floats<S: Simd, E: Element>(
        &self,
        s: S,
        parts: [&mut [u8]; 2],
        slot: usize,
        [key, value]: [&[f32]; 2],
    ) {
        let [keys, values] = parts.map(bytemuck::cast_slice_mut::<_, E>);
        convert(s, key, keys[slot..].iter_mut().step_by(PAGE_TOKENS));
        convert(s, value, values[slot * self.width()..][..self.width()].iter_mut());
    }

    #[inline(always)]
    fn store_integers<S: Simd>(
        &self,
        s: S,
        [keys, values]: [&mut [u8]; 2],
        slot: usize,
        [key, value]: [&[f32]; 2],
    ) {
        // In a closure, the intrinsics would be compiled without the CPU's features, and not inlined.
        let factors =
            [int8_factor(max_magnitude(s, key), TINY), int8_factor(max_magnitude(s, value), TINY)];
        let (keys, scales) = keys.split_at_mut(PAGE_TOKENS * self.width());
        let scales = bytemuck::cast_slice_mut::<_, [f32; PAGE_TOKENS]>(scales);
        (scales[0][slot], scales[1][slot]) = (factors[0].recip(), factors[1].recip());

        let blocks = bytemuck::cast_slice_mut::<_, [[u32; PAGE_TOKENS]; BLOCK / 4]>(keys);
        for (lines, key) in blocks.iter_mut().zip(key.chunks(BLOCK)) {
            let quads: [u32; BLOCK / 4] = bytemuck::cast(round(s, key, factors[0]));
            lines.iter_mut().zip(quads).for_each(|(line, quad)| line[slot] = quad ^ 0x8080_8080);
        }
        let blocks = bytemuck::cast_slice_mut::<_, [[[i8; 4]; BLOCK]; PAGE_TOKENS / 4]>(values);
        for (lines, value) in blocks.iter_mut().zip(value.chunks(BLOCK)) {
            let lanes = lines[slot / 4].iter_mut().zip(round(s, value, factors[1]));
            lanes.for_each(|(quad, rounded)| quad[slot % 4] = rounded);
        }
    }
}

/// Up to a block of numbers times `factor`, padded with zeros.
#[inline(always)]
fn round<S: Simd>(s: S, x: &[f32], factor: f32) -> [i8; BLOCK] {
    let mut rounded = [0; BLOCK];
    for (chunk, rounded) in x.chunks(S::LANES).zip(rounded.chunks_exact_mut(S::LANES)) {
        // SAFETY: the chunk holds one vector.
        unsafe { s.store_i8(rounded.as_mut_ptr(), s.mul(s.read(chunk), s.splat(factor))) };
    }
    rounded
}

/// Writes `x` to `places` as elements, then zeros to a whole vector.
#[inline(always)]
fn convert<'a, S: Simd, E: Element>(s: S, x: &[f32], mut places: impl Iterator<Item = &'a mut E>) {
    for chunk in x.chunks(S::LANES) {
        let mut elements = [E::zeroed(); MAX_LANES];
        // SAFETY: no backend has more lanes than that.
        unsafe { E::store(s, elements.as_mut_ptr(), s.read(chunk)) };
        for (&element, place) in elements[..S::LANES].iter().zip(&mut places) {
            *place = element;
        }
    }
}
