//! One KV head's keys and values for a page of positions.
//!
//! ```text
//! keys    [head_dim][32]    a position in each lane, so scores need no sums across lanes
//! values  [32][width]       `width` is `head_dim`, padded to whole vectors
//! scales  [2][32] f32       of each key and each value, in int8 only
//! ```

use bytemuck::Pod;
use half::f16;

use crate::Isa;
use crate::elementwise::max_magnitude;
use crate::inputs::{TINY, int8_factor};
use crate::simd::{MAX_LANES, Simd};

pub const PAGE_TOKENS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheType {
    F32,
    F16,
    Int8,
}

/// Evaluates `$body` with `$E` naming the [`Element`] of a cache type.
macro_rules! with_element {
    ($cache_type:expr, $E:ident => $body:expr) => {
        match $cache_type {
            CacheType::F32 => with_element!(@as f32, $E, $body),
            CacheType::F16 => with_element!(@as half::f16, $E, $body),
            CacheType::Int8 => with_element!(@as i8, $E, $body),
        }
    };
    (@as $type:ty, $E:ident, $body:expr) => {{
        type $E = $type;
        $body
    }};
}
pub(super) use with_element;

/// A number in the cache.
pub(super) trait Element: Pod {
    /// Whether each key and each value has a scale beside it.
    const SCALED: bool = false;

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

impl Element for i8 {
    const SCALED: bool = true;

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::F {
        // SAFETY: the caller's duty.
        unsafe { s.load_i8(from) }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(s: S, to: *mut Self, x: S::F) {
        // SAFETY: the caller's duty.
        unsafe { s.store_i8(to, x) }
    }
}

/// The shape of one KV head's page.
#[derive(Clone, Copy, Debug)]
pub struct HeadLayout {
    pub isa: Isa,
    pub cache_type: CacheType,
    pub head_dim: usize,
}

pub(super) struct Page<'a, E> {
    pub keys: &'a [E],
    pub values: &'a [E],
    pub scales: &'a [f32],
}

impl HeadLayout {
    pub(super) fn width(&self) -> usize {
        self.head_dim.next_multiple_of(MAX_LANES)
    }

    pub fn page_bytes(&self) -> usize {
        with_element!(self.cache_type, E => {
            let scales = if E::SCALED { 2 * size_of::<f32>() } else { 0 };
            PAGE_TOKENS * ((self.head_dim + self.width()) * size_of::<E>() + scales)
        })
    }

    #[inline(always)]
    pub(super) fn view<'a, E: Element>(&self, page: &'a [u8]) -> Page<'a, E> {
        let (keys, rest) = page.split_at(PAGE_TOKENS * self.head_dim * size_of::<E>());
        let (values, scales) = rest.split_at(PAGE_TOKENS * self.width() * size_of::<E>());
        Page {
            keys: bytemuck::cast_slice(keys),
            values: bytemuck::cast_slice(values),
            scales: bytemuck::cast_slice(scales),
        }
    }

    /// Stores a key and a value at position `slot` of a page, which is aligned for `f32`.
    pub fn store(&self, page: &mut [u8], slot: usize, key: &[f32], value: &[f32]) {
        assert!(slot < PAGE_TOKENS && key.len() == self.head_dim && value.len() == self.head_dim);
        with_element!(self.cache_type, E => dispatch!(self.isa, |s| {
            let (keys, rest) = page.split_at_mut(PAGE_TOKENS * self.head_dim * size_of::<E>());
            let (values, scales) = rest.split_at_mut(PAGE_TOKENS * self.width() * size_of::<E>());
            let (keys, values): (&mut [E], &mut [E]) = (bytemuck::cast_slice_mut(keys), bytemuck::cast_slice_mut(values));
            let key_scale = convert(s, key, keys[slot..].iter_mut().step_by(PAGE_TOKENS));
            let value_scale = convert(s, value, values[slot * self.width()..][..self.width()].iter_mut());
            if E::SCALED {
                let scales: &mut [f32] = bytemuck::cast_slice_mut(scales);
                (scales[slot], scales[PAGE_TOKENS + slot]) = (key_scale, value_scale);
            }
        }))
    }
}

/// Writes `x` to `places` as elements, then zeros to a whole vector, and returns their scale.
#[inline(always)]
fn convert<'a, S: Simd, E: Element>(
    s: S,
    x: &[f32],
    mut places: impl Iterator<Item = &'a mut E>,
) -> f32 {
    let factor = if E::SCALED { int8_factor(max_magnitude(s, x), TINY) } else { 1.0 };
    for chunk in x.chunks(S::LANES) {
        let mut elements = [E::zeroed(); MAX_LANES];
        // SAFETY: no backend has more lanes than that.
        unsafe { E::store(s, elements.as_mut_ptr(), s.mul(s.read(chunk), s.splat(factor))) };
        for (&element, place) in elements[..S::LANES].iter().zip(&mut places) {
            *place = element;
        }
    }
    1.0 / factor
}
