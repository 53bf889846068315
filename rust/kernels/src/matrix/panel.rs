//! Panels: as many rows as a vector has lanes, interleaved so that each lane sums its own row.
//!
//! ```text
//! panel  = header, unit, unit, ...
//! header = a vector or two of scales for each group of blocks
//! unit   = the block's own scales, then a vector for each word of codes
//! ```

use std::marker::PhantomData;
use std::ops::Range;

use citric_formats::{BLOCK, CodedRow};

use super::scales::{Lane, Rule, Scales};
use crate::block::GROUP_BLOCKS;
use crate::codes::{BLOCK_QUADS, Codes};
use crate::simd::Simd;

/// A block of a panel: the `place`th of its `unit`. The place should be a constant, so that the
/// shifts and masks which unpack the block are constants too.
#[derive(Clone, Copy)]
pub struct BlockIndex {
    pub unit: usize,
    pub place: usize,
}

/// Neighbouring panels, as the tile kernels read them.
pub trait Panels<S: Simd>: Copy {
    const MAX_CODE: u8;
    const RULE: Rule;
    const UNIT_BLOCKS: usize;

    /// See [`Codes::LIFT`].
    const LIFT: u32 = 0;

    /// Whether a quad is a plain load.
    const IS_UNPACKED: bool = false;

    /// One quad of codes for each row of a panel. `quad` counts from the start of the unit.
    ///
    /// # Safety
    /// The memory behind `self` is alive, and holds that panel and the block that `quad` lies in.
    unsafe fn quad<const LIFTED: bool>(self, s: S, panel: usize, unit: usize, quad: usize) -> S::W;

    /// The scale and the offset of a part of a block, for each row of a panel.
    ///
    /// # Safety
    /// The memory behind `self` is alive, and holds that panel and that block. `part` is below
    /// [`Rule::parts`].
    unsafe fn scales(self, s: S, panel: usize, at: BlockIndex, part: usize) -> [S::F; 2];

    /// Prefetches one quad's share of what comes later. Bursts are a tenth slower on Zen 4.
    fn prefetch(self, s: S, panel: usize, unit: usize, quad: usize);

    /// Prefetches as far ahead of a block's entry in the header.
    #[inline(always)]
    fn prefetch_header(self, _: S, _panel: usize, _block: usize) {}

    /// The same panels, for the tile of tokens after one that covered `blocks` blocks.
    #[inline(always)]
    fn for_next_tile(self, _blocks: usize) -> Self {
        self
    }
}

/// The shape of a panel with codes `C` and scales `K`.
pub struct Shape<S, C, K> {
    blocks: usize,
    group_blocks: usize,
    codes: C,
    types: PhantomData<(S, K)>,
}

impl<S, C: Copy, K> Copy for Shape<S, C, K> {}

impl<S, C: Copy, K> Clone for Shape<S, C, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd, C: Codes<S>, K: Scales> Shape<S, C, K> {
    const UNIT_BYTES: usize = (K::BLOCK_BYTES + 4 * C::UNIT_WORDS) * S::LANES;

    pub fn new(_: S, codes: C, _: K, cols: usize, group_cols: usize) -> Self {
        const { assert!(C::UNIT_BLOCKS == 1 || K::BLOCK_BYTES == 0) };
        let (blocks, group_blocks) = (cols.div_ceil(BLOCK), group_cols / BLOCK);
        Self { blocks, group_blocks, codes, types: PhantomData }
    }

    fn header_bytes(self) -> usize {
        self.blocks.div_ceil(self.group_blocks) * K::GROUP_BYTES * S::LANES
    }

    pub fn bytes(self) -> usize {
        let words = (self.blocks * C::UNIT_WORDS).div_ceil(C::UNIT_BLOCKS);
        self.header_bytes() + (self.blocks * K::BLOCK_BYTES + 4 * words) * S::LANES
    }

    /// Writes `row` into its lane of `panel`.
    #[inline(always)]
    pub fn pack(self, s: S, row: &CodedRow, row_index: usize, panel: &mut [u8]) {
        let (lanes, lane) = (S::LANES, row_index % S::LANES);
        let (header, units) = panel.split_at_mut(self.header_bytes());
        for (group, bytes) in header.chunks_exact_mut((K::GROUP_BYTES * lanes).max(1)).enumerate() {
            K::pack_group(row, group, Lane { bytes, lane, s });
        }
        // Whole units come first and apart, so that their loops have constant bounds.
        let mut units = units.chunks_exact_mut(Self::UNIT_BYTES);
        let mut codes = row.codes.chunks_exact(C::UNIT_BLOCKS * BLOCK);
        for (unit, (bytes, codes)) in (&mut units).zip(&mut codes).enumerate() {
            // Or the loop is vectorised over units, with scatters that Bochs cannot run.
            std::hint::black_box(());
            let (scales, words) = bytes.split_at_mut(K::BLOCK_BYTES * lanes);
            K::pack_block(row, unit, Lane { bytes: scales, lane, s });
            let mut words = Lane { bytes: words, lane, s };
            C::pack(codes, |index, word| words.put(index, word.to_le_bytes()));
        }
        if !codes.remainder().is_empty() {
            let mut words = Lane { bytes: units.into_remainder(), lane, s };
            C::pack(codes.remainder(), |index, word| words.put(index, word.to_le_bytes()));
        }
    }

    /// Panels of this shape, `stride` bytes apart.
    pub fn at(self, first: *const u8, stride: usize) -> Packed<S, C, K> {
        let group_inverse = (1_u64 << 32).div_ceil(self.group_blocks as u64);
        Packed { first, stride, header_bytes: self.header_bytes(), group_inverse, shape: self }
    }
}

/// Panels as they lie in a matrix.
pub struct Packed<S, C, K> {
    first: *const u8,
    stride: usize,
    header_bytes: usize,
    /// Divides by the blocks in a group with a multiplication. Exact below 65,536 blocks.
    group_inverse: u64,
    shape: Shape<S, C, K>,
}

impl<S, C: Copy, K> Copy for Packed<S, C, K> {}

impl<S, C: Copy, K> Clone for Packed<S, C, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd, C: Codes<S>, K: Scales> Packed<S, C, K> {
    /// The panels from `panel` on.
    pub fn skip(self, panel: usize) -> Self {
        Self { first: self.first.wrapping_add(panel * self.stride), ..self }
    }

    pub fn blocks(self) -> usize {
        self.shape.blocks
    }

    /// The header's entry for a block's group.
    #[inline(always)]
    fn group(self, panel: usize, block: usize) -> *const u8 {
        let group = ((block as u64 * self.group_inverse) >> 32) as usize;
        self.first.wrapping_add(panel * self.stride + group * K::GROUP_BYTES * S::LANES)
    }

    #[inline(always)]
    fn unit(self, panel: usize, unit: usize) -> *const u8 {
        let offset = self.header_bytes + unit * Shape::<S, C, K>::UNIT_BYTES;
        self.first.wrapping_add(panel * self.stride + offset)
    }
}

impl<S: Simd, C: Codes<S>, K: Scales> Panels<S> for Packed<S, C, K> {
    const MAX_CODE: u8 = C::MAX;
    const RULE: Rule = K::RULE;
    const UNIT_BLOCKS: usize = C::UNIT_BLOCKS;
    const LIFT: u32 = C::LIFT;

    #[inline(always)]
    unsafe fn quad<const LIFTED: bool>(self, s: S, panel: usize, unit: usize, quad: usize) -> S::W {
        // SAFETY: the codes follow the unit's scales, and the caller vouches for the unit.
        unsafe {
            let (codes, words) =
                (self.shape.codes, self.unit(panel, unit).add(K::BLOCK_BYTES * S::LANES));
            if LIFTED { codes.lifted_quad(s, words, quad) } else { codes.quad(s, words, quad) }
        }
    }

    #[inline(always)]
    unsafe fn scales(self, s: S, panel: usize, at: BlockIndex, part: usize) -> [S::F; 2] {
        let group = self.group(panel, at.unit * C::UNIT_BLOCKS + at.place);
        // SAFETY: the caller vouches for the block, and the header has an entry for its group.
        let [scale, offset] = unsafe { K::load(s, group, self.unit(panel, at.unit), part) };
        match K::RULE.middle_code(C::MAX) {
            middle @ 1.. if K::RULE.affine => {
                [scale, s.mul_add(scale, s.splat(middle.into()), offset)]
            }
            _ => [scale, offset],
        }
    }

    #[inline(always)]
    fn prefetch(self, s: S, panel: usize, unit: usize, quad: usize) {
        let lines = Shape::<S, C, K>::UNIT_BYTES.div_ceil(64);
        let first_line = |quad: usize| (quad * lines).div_ceil(C::UNIT_BLOCKS * BLOCK_QUADS);
        for line in first_line(quad)..first_line(quad + 1) {
            s.prefetch_weights(self.unit(panel, unit).wrapping_add(S::READ_AHEAD + 64 * line));
        }
    }

    #[inline(always)]
    fn prefetch_header(self, s: S, panel: usize, block: usize) {
        if K::GROUP_BYTES > 0 {
            s.prefetch_weights(self.group(panel, block).wrapping_add(S::READ_AHEAD));
        }
    }
}

/// Holds an [`Unpacked`] stretch of two panels, a byte for each code. It fits the L1 cache.
#[repr(align(64))]
pub struct Scratch([u8; 20 << 10]);

impl Default for Scratch {
    fn default() -> Self {
        Self([0; _])
    }
}

/// A *stretch* is a run of consecutive blocks. This is one of two panels of type `P`, unpacked once
/// to serve many tokens.
///
/// ```text
/// block = quad 0 of both panels, ..., quad 7 of both, then their scales and offsets likewise
/// ```
///
/// While tiles work on it, they prefetch the same stretch of the next strip, a line for each block.
#[derive(Clone, Copy)]
pub struct Unpacked<P> {
    blocks: *const u8,
    packed: P,
    /// Where this tile's prefetches start in the first panel, and where the last tile's do.
    upcoming: *const u8,
    last_upcoming: *const u8,
}

impl<S: Simd, C: Codes<S>, K: Scales> Unpacked<Packed<S, C, K>> {
    const BLOCK_VECTORS: usize = 2 * (BLOCK_QUADS + K::RULE.parts * K::RULE.part_vectors());

    /// The most blocks in a stretch. They make whole groups.
    pub const CAPACITY: usize = {
        let blocks = size_of::<Scratch>() / (Self::BLOCK_VECTORS * 4 * S::LANES);
        blocks - blocks % GROUP_BLOCKS
    };

    #[inline(always)]
    fn offset(block: usize, vector: usize, panel: usize) -> usize {
        (block * Self::BLOCK_VECTORS + 2 * vector + panel) * 4 * S::LANES
    }

    /// Of a part's scale if `index` is 0, and of its offset if it is 1.
    #[inline(always)]
    fn scale_offset(block: usize, part: usize, index: usize, panel: usize) -> usize {
        Self::offset(block, BLOCK_QUADS + part * K::RULE.part_vectors() + index, panel)
    }

    /// Unpacks a stretch, which may start and end within a unit.
    ///
    /// # Safety
    /// `panels` leads to two panels that both have those blocks, and they are at most
    /// [`Self::CAPACITY`]. The result points into `scratch`: the caller neither moves nor changes
    /// that while it uses the result.
    pub unsafe fn new(
        s: S,
        panels: Packed<S, C, K>,
        stretch: Range<usize>,
        scratch: &mut Scratch,
    ) -> Self {
        let (to, first, blocks) = (scratch.0.as_mut_ptr(), stretch.start, stretch.len());
        let (first_unit, end_unit) = (first / C::UNIT_BLOCKS, stretch.end.div_ceil(C::UNIT_BLOCKS));
        enable!(
            s,
            for unit in first_unit..end_unit {
                for panel in 0..2 {
                    unroll!(place in [0, 1, 2, 3, 4] if < C::UNIT_BLOCKS, {
                        let block = (unit * C::UNIT_BLOCKS + place).wrapping_sub(first);
                        if block < blocks {
                            // SAFETY: the caller vouches for the block, and that the scratch holds it.
                            unsafe {
                                let mut quads = [s.splat_word(0); BLOCK_QUADS];
                                unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                                    panels.prefetch(s, panel, unit, place * BLOCK_QUADS + quad);
                                    quads[quad] = panels.quad::<false>(s, panel, unit, place * BLOCK_QUADS + quad);
                                });
                                for quad in 0..BLOCK_QUADS {
                                    s.store_words(to.add(Self::offset(block, quad, panel)), quads[quad]);
                                }
                                unroll!(part in [0, 1] if < K::RULE.parts, {
                                    let scales = panels.scales(s, panel, BlockIndex { unit, place }, part);
                                    for i in 0..K::RULE.part_vectors() {
                                        s.store(to.add(Self::scale_offset(block, part, i, panel)).cast(), scales[i]);
                                    }
                                });
                            }
                        }
                    });
                }
            }
        );
        let next_strip = |unit| panels.unit(0, unit).wrapping_add(panels.shape.bytes());
        Self {
            blocks: to,
            packed: panels,
            upcoming: next_strip(first_unit),
            last_upcoming: next_strip(end_unit).wrapping_sub(64 * blocks),
        }
    }
}

impl<S: Simd, C: Codes<S>, K: Scales> Panels<S> for Unpacked<Packed<S, C, K>> {
    const MAX_CODE: u8 = C::MAX;
    const RULE: Rule = K::RULE;
    const UNIT_BLOCKS: usize = 1;
    const IS_UNPACKED: bool = true;

    #[inline(always)]
    unsafe fn quad<const LIFTED: bool>(
        self,
        s: S,
        panel: usize,
        block: usize,
        quad: usize,
    ) -> S::W {
        // SAFETY: the caller vouches that the block was unpacked.
        unsafe { s.load_words(self.blocks.add(Self::offset(block, quad, panel))) }
    }

    #[inline(always)]
    unsafe fn scales(self, s: S, panel: usize, at: BlockIndex, part: usize) -> [S::F; 2] {
        let [a, b] =
            [0, K::RULE.part_vectors() - 1].map(|i| Self::scale_offset(at.unit, part, i, panel));
        // SAFETY: the caller vouches that the block was unpacked.
        unsafe { [s.load(self.blocks.add(a).cast()), s.load(self.blocks.add(b).cast())] }
    }

    #[inline(always)]
    fn prefetch(self, s: S, panel: usize, block: usize, quad: usize) {
        if quad == 0 {
            s.prefetch_weights(self.upcoming.wrapping_add(panel * self.packed.stride + 64 * block));
        }
    }

    #[inline(always)]
    fn for_next_tile(self, blocks: usize) -> Self {
        Self { upcoming: self.upcoming.wrapping_add(64 * blocks).min(self.last_upcoming), ..self }
    }
}
