//! How a panel's scales are stored: in its header, beside each block's codes, or both.

use citric_formats::CodedRow;
use half::f16;

use crate::simd::{MAX_LANES, Simd};

/// How a block's two vectors of scales, `[a, b]`, turn its codes into weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Rule {
    /// `a * (code - zero)`, where `zero` is the middle code. One bit stands for `-a` or `a`.
    Centred,
    /// The same, with `b` in place of `a` for the second half of the block.
    CentredHalves,
    /// `a * (code - zero) + b`, where `zero` is [`Rule::middle_code`].
    Affine,
}

impl Rule {
    /// Into how many parts a block's scales cut it.
    pub const fn parts(self) -> usize {
        if matches!(self, Self::CentredHalves) { 2 } else { 1 }
    }

    /// What kernels subtract from the codes. Affine ones are centred only to fit 16-bit sums.
    pub const fn middle_code(self, max_code: u8) -> u8 {
        if matches!(self, Self::Affine) && max_code < 16 { 0 } else { max_code.div_ceil(2) }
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

    /// A block's `[a, b]`, as [`Self::RULE`] reads them.
    ///
    /// # Safety
    /// `group` is valid for reading `GROUP_BYTES * S::LANES` bytes, and `block` for reading
    /// `BLOCK_BYTES * S::LANES`.
    unsafe fn load<S: Simd>(s: S, group: *const u8, block: *const u8) -> [S::F; 2];
}

/// An `f32` for each group.
pub struct PerGroup;

impl Scales for PerGroup {
    const RULE: Rule = Rule::Centred;
    const GROUP_BYTES: usize = 4;
    const BLOCK_BYTES: usize = 0;

    #[inline(always)]
    fn pack_group(row: &CodedRow, group: usize, mut to: Lane<impl Simd>) {
        to.put(0, row.scales[group].to_ne_bytes());
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, group: *const u8, _: *const u8) -> [S::F; 2] {
        // SAFETY: this is what `pack_group` wrote.
        [unsafe { s.load(group.cast()) }; 2]
    }
}

/// An `f16` for each group.
pub struct HalfPerGroup;

impl Scales for HalfPerGroup {
    const RULE: Rule = Rule::Centred;
    const GROUP_BYTES: usize = 2;
    const BLOCK_BYTES: usize = 0;

    #[inline(always)]
    fn pack_group(row: &CodedRow, group: usize, mut to: Lane<impl Simd>) {
        to.put_f16(0, row.scales[group]);
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, group: *const u8, _: *const u8) -> [S::F; 2] {
        // SAFETY: this is what `pack_group` wrote.
        [unsafe { s.load_f16(group.cast()) }; 2]
    }
}

/// An `f16` for each block.
pub struct PerBlock;

impl Scales for PerBlock {
    const RULE: Rule = Rule::Centred;
    const GROUP_BYTES: usize = 0;
    const BLOCK_BYTES: usize = 2;

    #[inline(always)]
    fn pack_block(row: &CodedRow, block: usize, mut to: Lane<impl Simd>) {
        to.put_f16(0, row.scales[block]);
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, _: *const u8, block: *const u8) -> [S::F; 2] {
        // SAFETY: this is what `pack_block` wrote.
        [unsafe { s.load_f16(block.cast()) }; 2]
    }
}

/// Two `f16` for each group, times two `i8` for each block: a scale and a minimum if `AFFINE`,
/// or else a scale for each half.
pub struct TwoLevel<const AFFINE: bool>;

impl<const AFFINE: bool> Scales for TwoLevel<AFFINE> {
    const RULE: Rule = if AFFINE { Rule::Affine } else { Rule::CentredHalves };
    const GROUP_BYTES: usize = 4;
    const BLOCK_BYTES: usize = 2;

    #[inline(always)]
    fn pack_group(row: &CodedRow, group: usize, mut to: Lane<impl Simd>) {
        to.put_f16(0, row.scales[group]);
        to.put_f16(1, if AFFINE { -row.mins[group] } else { row.scales[group] });
    }

    #[inline(always)]
    fn pack_block(row: &CodedRow, block: usize, mut to: Lane<impl Simd>) {
        let [a, b] = match AFFINE {
            true => [row.sub_scales[block], row.sub_mins[block]],
            false => [row.sub_scales[2 * block], row.sub_scales[2 * block + 1]],
        };
        to.put(0, a.to_ne_bytes());
        to.put(1, b.to_ne_bytes());
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, group: *const u8, block: *const u8) -> [S::F; 2] {
        let (outer, inner) = (group.cast::<f16>(), block.cast::<i8>());
        // SAFETY: these are the vectors that `pack_group` and `pack_block` wrote.
        unsafe {
            let a = s.mul(s.load_f16(outer), s.load_i8(inner));
            [a, s.mul(s.load_f16(outer.add(S::LANES)), s.load_i8(inner.add(S::LANES)))]
        }
    }
}
