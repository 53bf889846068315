//! How a panel's scales are stored: in its header, beside each block's codes, or both.

use citric_formats::CodedRow;
use half::f16;

use crate::simd::{MAX_LANES, Simd};

/// How a part of a block turns its codes into weights: `scale * (code - middle) + offset`. One bit
/// stands for `-scale` or `scale`.
#[derive(Clone, Copy)]
pub struct Rule {
    /// Into how many parts a block's scales cut it: 1 or 2.
    pub parts: usize,
    /// Whether there is an offset.
    pub affine: bool,
}

impl Rule {
    const PLAIN: Self = Self { parts: 1, affine: false };

    /// The vectors that a part has: its scale, and its offset if any.
    pub const fn part_vectors(self) -> usize {
        1 + self.affine as usize
    }

    /// What kernels subtract from the codes. Affine ones are centred only to fit 16-bit sums.
    pub const fn middle_code(self, max_code: u8) -> u8 {
        if self.affine && max_code < 16 { 0 } else { max_code.div_ceil(2) }
    }
}

/// One row's place in a run of vectors.
pub struct Lane<'a, S> {
    pub s: S,
    pub bytes: &'a mut [u8],
    pub lane: usize,
}

impl<S: Simd> Lane<'_, S> {
    /// Writes this row's element of a vector of `N`-byte elements.
    #[inline(always)]
    pub fn put<const N: usize>(&mut self, vector: usize, element: [u8; N]) {
        self.bytes[(vector * S::LANES + self.lane) * N..][..N].copy_from_slice(&element);
    }

    #[inline(always)]
    fn put_f16(&mut self, vector: usize, value: f32) {
        let mut halves = [f16::ZERO; MAX_LANES];
        // SAFETY: no backend has more lanes than that.
        unsafe { self.s.store_f16(halves.as_mut_ptr(), self.s.splat(value)) };
        self.put(vector, halves[0].to_ne_bytes());
    }
}

/// A way to store scales. A *group* is the run of blocks that share an entry of the panel's header.
pub trait Scales {
    const RULE: Rule;
    /// Bytes that a row has in the header, for each group of blocks.
    const GROUP_BYTES: usize;
    /// Bytes that a row has in front of each block's codes.
    const BLOCK_BYTES: usize;

    fn pack_group(_row: &CodedRow, _group: usize, _to: Lane<impl Simd>) {}

    fn pack_block(_row: &CodedRow, _block: usize, _to: Lane<impl Simd>) {}

    /// The scale and the offset of a part of a block. Only an affine rule reads the offset, which
    /// is for codes that are not centred. `part` should be a constant.
    ///
    /// # Safety
    /// `group` is valid for reading `GROUP_BYTES * S::LANES` bytes, and `block` for reading
    /// `BLOCK_BYTES * S::LANES`. `part` is below [`Rule::parts`].
    unsafe fn load<S: Simd>(s: S, group: *const u8, block: *const u8, part: usize) -> [S::F; 2];
}

/// An `f32` for each group.
pub struct PerGroup;

impl Scales for PerGroup {
    const RULE: Rule = Rule::PLAIN;
    const GROUP_BYTES: usize = 4;
    const BLOCK_BYTES: usize = 0;

    #[inline(always)]
    fn pack_group(row: &CodedRow, group: usize, mut to: Lane<impl Simd>) {
        to.put(0, row.scales[group].to_ne_bytes());
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, group: *const u8, _: *const u8, _: usize) -> [S::F; 2] {
        // SAFETY: this is what `pack_group` wrote.
        [unsafe { s.load(group.cast()) }; 2]
    }
}

/// An `f16` for each group.
pub struct HalfPerGroup;

impl Scales for HalfPerGroup {
    const RULE: Rule = Rule::PLAIN;
    const GROUP_BYTES: usize = 2;
    const BLOCK_BYTES: usize = 0;

    #[inline(always)]
    fn pack_group(row: &CodedRow, group: usize, mut to: Lane<impl Simd>) {
        to.put_f16(0, row.scales[group]);
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, group: *const u8, _: *const u8, _: usize) -> [S::F; 2] {
        // SAFETY: this is what `pack_group` wrote.
        [unsafe { s.load_f16(group.cast()) }; 2]
    }
}

/// An `f16` scale for each block, and an `f16` offset if `AFFINE`.
pub struct PerBlock<const AFFINE: bool = false>;

impl<const AFFINE: bool> Scales for PerBlock<AFFINE> {
    const RULE: Rule = Rule { parts: 1, affine: AFFINE };
    const GROUP_BYTES: usize = 0;
    const BLOCK_BYTES: usize = 2 * Self::RULE.part_vectors();

    #[inline(always)]
    fn pack_block(row: &CodedRow, block: usize, mut to: Lane<impl Simd>) {
        to.put_f16(0, row.scales[block]);
        if AFFINE {
            to.put_f16(1, -row.mins[block]);
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, _: *const u8, block: *const u8, _: usize) -> [S::F; 2] {
        let halves = block.cast::<f16>();
        // SAFETY: this is what `pack_block` wrote.
        unsafe { [s.load_f16(halves), s.load_f16(halves.add(usize::from(AFFINE) * S::LANES))] }
    }
}

/// A power of two for each block, as its exponent in an `i8`. Subnormal ones become zero.
pub struct Exponent;

impl Scales for Exponent {
    const RULE: Rule = Rule::PLAIN;
    const GROUP_BYTES: usize = 0;
    const BLOCK_BYTES: usize = 1;

    #[inline(always)]
    fn pack_block(row: &CodedRow, block: usize, mut to: Lane<impl Simd>) {
        to.put(0, [((row.scales[block].to_bits() >> 23) as u8).wrapping_sub(127)]);
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, _: *const u8, block: *const u8, _: usize) -> [S::F; 2] {
        // SAFETY: this is what `pack_block` wrote.
        [s.pow2(unsafe { s.load_i8(block.cast()) }); 2]
    }
}

/// An `f32` for each group, times an `i8` for each of a block's `PARTS`.
pub struct TwoLevel<const PARTS: usize>;

impl<const PARTS: usize> Scales for TwoLevel<PARTS> {
    const RULE: Rule = Rule { parts: PARTS, affine: false };
    const GROUP_BYTES: usize = PerGroup::GROUP_BYTES;
    const BLOCK_BYTES: usize = PARTS;

    #[inline(always)]
    fn pack_group(row: &CodedRow, group: usize, to: Lane<impl Simd>) {
        PerGroup::pack_group(row, group, to);
    }

    #[inline(always)]
    fn pack_block(row: &CodedRow, block: usize, mut to: Lane<impl Simd>) {
        for part in 0..PARTS {
            to.put(part, row.sub_scales[PARTS * block + part].to_ne_bytes());
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, group: *const u8, block: *const u8, part: usize) -> [S::F; 2] {
        // SAFETY: these are the vectors that `pack_group` and `pack_block` wrote.
        [unsafe { s.mul(s.load(group.cast()), s.load_i8(block.add(part * S::LANES).cast())) }; 2]
    }
}

/// An `f16` scale and offset for each group. Each is multiplied by an `i8` for each block, or if
/// `PARTS` is 2, by four bits for each half of a block.
pub struct TwoLevelAffine<const PARTS: usize>;

impl<const PARTS: usize> Scales for TwoLevelAffine<PARTS> {
    const RULE: Rule = Rule { parts: PARTS, affine: true };
    const GROUP_BYTES: usize = 4;
    const BLOCK_BYTES: usize = 2;

    #[inline(always)]
    fn pack_group(row: &CodedRow, group: usize, mut to: Lane<impl Simd>) {
        to.put_f16(0, row.scales[group]);
        to.put_f16(1, -row.mins[group]);
    }

    #[inline(always)]
    fn pack_block(row: &CodedRow, block: usize, mut to: Lane<impl Simd>) {
        let nibbles = |half: usize| 16 * (row.sub_mins[half] - 8) + row.sub_scales[half];
        let [a, b] = match PARTS {
            1 => [row.sub_scales[block], row.sub_mins[block]],
            _ => [nibbles(2 * block), nibbles(2 * block + 1)],
        };
        to.put(0, a.to_ne_bytes());
        to.put(1, b.to_ne_bytes());
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, group: *const u8, block: *const u8, part: usize) -> [S::F; 2] {
        let (outer, inner) = (group.cast::<f16>(), block.cast::<i8>());
        // SAFETY: these are the vectors that `pack_group` and `pack_block` wrote.
        unsafe {
            let [scale, min] = if PARTS == 1 {
                [s.load_i8(inner), s.load_i8(inner.add(S::LANES))]
            } else {
                let both = s.load_i8(inner.add(part * S::LANES));
                let high = s.round(s.mul_add(both, s.splat(1.0 / 16.0), s.splat(-7.5 / 16.0)));
                [s.mul_add(high, s.splat(-16.0), both), s.add(high, s.splat(8.0))]
            };
            [s.mul(s.load_f16(outer), scale), s.mul(s.load_f16(outer.add(S::LANES)), min)]
        }
    }
}
