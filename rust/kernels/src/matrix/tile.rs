//! The inner loops: `V` panels times `T` tokens, summed in registers.

use super::panel::{BlockIndex, Panels};
use super::strip::STRIP;
use crate::block::{Block, GROUP_BLOCKS};
use crate::codes::BLOCK_QUADS;
use crate::simd::Simd;

/// Where a tile finds its inputs and keeps its sums.
#[derive(Clone, Copy)]
pub struct Operands {
    /// The first token's first block.
    pub inputs: *const Block,
    /// Bytes from one token's inputs to the next's.
    pub stride: usize,
    pub blocks: usize,
    /// The first token's sum for the first row. Tokens are [`STRIP`] apart.
    pub sums: *mut f32,
}

impl Operands {
    /// The operands from a later token, block and row on.
    #[inline(always)]
    pub fn skip(self, tokens: usize, blocks: usize, rows: usize) -> Self {
        let inputs = self.inputs.wrapping_byte_add(tokens * self.stride).wrapping_add(blocks);
        Self { inputs, sums: self.sums.wrapping_add(tokens * STRIP + rows), ..self }
    }
}

/// An inner loop, with its own way of keeping sums.
pub trait Tile {
    /// Whether it needs twice the registers for codes whose blocks share words.
    const HOLDS_SUMS_OVER_UNITS: bool = false;

    /// What a tile with integer sums takes from every code.
    fn subtracted_code<S: Simd>(_max_code: u8) -> u8 {
        0
    }

    /// Adds the products of `operands.blocks` blocks to the sums.
    ///
    /// # Safety
    /// `panels` leads to `V` panels and `operands.inputs` to `T` tokens, all with that many blocks.
    /// For each token, `operands.sums` is valid for reading and writing `V * S::LANES` floats.
    unsafe fn add<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
        s: S,
        panels: P,
        operands: Operands,
    );
}

/// Adds one quad of `V` panels times `T` tokens to `dots`.
///
/// # Safety
/// `panels` leads to `V` panels that have this block, and `quad` is below [`BLOCK_QUADS`].
#[inline(always)]
unsafe fn add_quad<S: Simd, P: Panels<S>, const V: usize, const T: usize, const LIFTED: bool>(
    s: S,
    panels: P,
    inputs: &[&Block; T],
    BlockIndex { unit, place }: BlockIndex,
    quad: usize,
    dots: &mut [[S::W; V]; T],
) {
    let mut codes = [s.splat_word(0); V];
    for v in 0..V {
        panels.prefetch(s, v, unit, place * BLOCK_QUADS + quad);
        // SAFETY: the caller vouches for the panels and the block.
        codes[v] = unsafe { panels.quad::<LIFTED>(s, v, unit, place * BLOCK_QUADS + quad) };
    }
    for t in 0..T {
        for v in 0..V {
            dots[t][v] = match P::MAX_CODE {
                u8::MAX => s.dot_bytes(dots[t][v], codes[v], inputs[t], quad),
                _ => s.dot_quad(dots[t][v], codes[v], inputs[t], quad),
            };
        }
    }
}

/// Each token's inputs for a block.
///
/// # Safety
/// `operands.inputs` leads to `T` tokens that have this block, and they outlive `'a`.
#[inline(always)]
unsafe fn inputs_at<'a, const T: usize>(operands: Operands, block: usize) -> [&'a Block; T] {
    // SAFETY: the caller's duty.
    std::array::from_fn(|t| unsafe { &*operands.skip(t, block, 0).inputs })
}

/// A tile's float sums. Unless they are held in registers, they stay in the L1 cache.
struct Sums<S: Simd, const V: usize, const T: usize> {
    operands: Operands,
    held: Option<[[S::F; V]; T]>,
}

impl<S: Simd, const V: usize, const T: usize> Sums<S, V, T> {
    /// # Safety
    /// For as long as the result lives, `operands.sums` meets the conditions of [`Tile::add`].
    #[inline(always)]
    unsafe fn new(s: S, operands: Operands, are_held: bool) -> Self {
        let (stored, mut held) = (Self { operands, held: None }, [[s.splat(0.0); V]; T]);
        for index in 0..if are_held { T * V } else { 0 } {
            held[index / V][index % V] = stored.get(s, index / V, index % V);
        }
        Self { operands, held: are_held.then_some(held) }
    }

    #[inline(always)]
    fn address(&self, t: usize, v: usize) -> *mut f32 {
        assert!(t < T && v < V);
        self.operands.skip(t, 0, v * S::LANES).sums
    }

    #[inline(always)]
    fn get(&self, s: S, t: usize, v: usize) -> S::F {
        match &self.held {
            Some(held) => held[t][v],
            // SAFETY: the caller of `new` vouches for the tile's sums.
            None => unsafe { s.load(self.address(t, v)) },
        }
    }

    #[inline(always)]
    fn set(&mut self, s: S, t: usize, v: usize, sum: S::F) {
        match &mut self.held {
            Some(held) => held[t][v] = sum,
            // SAFETY: as above.
            None => unsafe { s.store(self.address(t, v), sum) },
        }
    }

    #[inline(always)]
    fn finish(mut self, s: S) {
        if let Some(held) = self.held.take() {
            for index in 0..T * V {
                self.set(s, index / V, index % V, held[index / V][index % V]);
            }
        }
    }
}

/// Minus the sum of the values in one of a block's `parts`, as [`Simd::dot`] keeps its sums.
#[inline(always)]
fn negated_sum<S: Simd>(s: S, inputs: &Block, part: usize, parts: usize) -> S::W {
    let whole = s.splat_word(inputs.negated_sum);
    let first_half = s.splat_word(inputs.negated_first_half);
    match (parts, part) {
        (1, _) => whole,
        (_, 0) => first_half,
        _ => s.sub_sums(whole, first_half),
    }
}

/// For any scales: each block's integer sum is scaled and added to a float.
pub struct Scaled;

impl Tile for Scaled {
    #[inline(always)]
    unsafe fn add<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
        s: S,
        panels: P,
        operands: Operands,
    ) {
        // SAFETY: the caller vouches for all that the loops below reach.
        enable!(s, unsafe {
            let mut sums = Sums::<S, V, T>::new(s, operands, const { 4 * T * V <= S::REGISTERS });
            for unit in 0..operands.blocks.div_ceil(P::UNIT_BLOCKS) {
                unroll!(place in [0, 1, 2, 3, 4] if < P::UNIT_BLOCKS, {
                    let block = unit * P::UNIT_BLOCKS + place;
                    if place > 0 && block >= operands.blocks {
                        break;
                    }
                    let inputs = inputs_at(operands, block);
                    unroll!(part in [0, 1] if < P::RULE.parts, {
                        Self::add_part::<S, P, V, T>(s, panels, &inputs, BlockIndex { unit, place }, part, &mut sums);
                    });
                });
            }
            sums.finish(s);
        })
    }
}

impl Scaled {
    /// Adds the part of a block that shares a scale: all of it, or one half.
    ///
    /// # Safety
    /// The conditions of [`Tile::add`] hold, the panels have the block `at`, and `part` is below
    /// `P::RULE.parts`.
    #[inline(always)]
    unsafe fn add_part<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
        s: S,
        panels: P,
        inputs: &[&Block; T],
        at: BlockIndex,
        part: usize,
        sums: &mut Sums<S, V, T>,
    ) {
        // Starting from minus the middle code times the inputs centres the codes. Narrow sums may
        // wrap on the way, but the centred total fits.
        let signed_bytes = S::SIGNED_BYTES && P::MAX_CODE == u8::MAX;
        let middle = if signed_bytes { 0 } else { P::RULE.middle_code(P::MAX_CODE) };
        let mut dots = [[s.splat_word(0); V]; T];
        for t in 0..T {
            let negated = negated_sum(s, inputs[t], part, P::RULE.parts);
            dots[t] = [s.scale_sums(negated, middle.into()); V];
        }
        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] if < BLOCK_QUADS / P::RULE.parts, {
            // SAFETY: the caller vouches for the panels and the block.
            unsafe { add_quad::<S, P, V, T, false>(s, panels, inputs, at, part * BLOCK_QUADS / 2 + quad, &mut dots) };
        });

        let mut scales = [[s.splat(0.0); 2]; V];
        for v in 0..V {
            if part == 0 {
                panels.prefetch_header(s, v, at.unit * P::UNIT_BLOCKS + at.place);
            }
            // SAFETY: as above.
            scales[v] = unsafe { panels.scales(s, v, at, part) };
        }
        for t in 0..T {
            let input_scale = s.splat(inputs[t].scale);
            let input_sum = match P::RULE.parts {
                1 => s.splat(inputs[t].sum),
                _ => {
                    let negated = s.widen(negated_sum(s, inputs[t], part, P::RULE.parts));
                    s.mul(s.to_float(negated), s.splat(-inputs[t].scale))
                }
            };
            for v in 0..V {
                let dot = s.to_float(if signed_bytes { dots[t][v] } else { s.widen(dots[t][v]) });
                let mut sum = s.mul_add(dot, s.mul(scales[v][0], input_scale), sums.get(s, t, v));
                if P::RULE.affine {
                    sum = s.mul_add(scales[v][1], input_sum, sum);
                }
                sums.set(s, t, v, sum);
            }
        }
    }
}

/// For codes of up to three values, and scales that hold for a whole group on both sides: the sums
/// stay integers until the group ends.
pub struct Grouped;

impl Tile for Grouped {
    const HOLDS_SUMS_OVER_UNITS: bool = true;

    #[inline(always)]
    unsafe fn add<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
        s: S,
        panels: P,
        operands: Operands,
    ) {
        // Each half of a narrow sum takes two products from each quad of its chain.
        const {
            let largest = (P::MAX_CODE as usize) << P::LIFT;
            assert!(GROUP_BLOCKS * BLOCK_QUADS * 127 * largest <= i16::MAX as usize);
        }
        // SAFETY: the caller vouches for all that the loops below reach.
        enable!(s, unsafe {
            // Small tiles have registers for a second chain of sums, which takes the odd quads.
            let chains = if const { V * T <= 4 } { 2 } else { 1 };
            let mut dots = [[[s.splat_word(0); V]; T]; 2];
            // Where blocks share words, a store between them would have those unpacked twice.
            let mut sums = Sums::<S, V, T>::new(s, operands, const { P::UNIT_BLOCKS > 1 });
            for unit in 0..operands.blocks.div_ceil(P::UNIT_BLOCKS) {
                unroll!(place in [0, 1, 2, 3, 4] if < P::UNIT_BLOCKS, {
                    let block = unit * P::UNIT_BLOCKS + place;
                    if place > 0 && block >= operands.blocks {
                        break;
                    }
                    let (inputs, at) = (inputs_at(operands, block), BlockIndex { unit, place });
                    unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                        match chains {
                            2 => add_quad::<S, P, V, T, true>(s, panels, &inputs, at, quad, &mut dots[quad % 2]),
                            _ => add_quad::<S, P, V, T, false>(s, panels, &inputs, at, quad, &mut dots[0]),
                        }
                    });
                    if (block + 1).is_multiple_of(GROUP_BLOCKS) || block + 1 == operands.blocks {
                        let scales = Self::scales::<S, P, V>(s, panels, at);
                        for t in 0..T {
                            for v in 0..V {
                                let mut dot = s.widen(dots[0][t][v]);
                                if chains == 2 {
                                    dot = s.add_words(dot, s.shift_right_signed(s.widen(dots[1][t][v]), P::LIFT));
                                }
                                let centred = Self::centred::<S, P>(s, dot, inputs[t]);
                                sums.set(s, t, v, s.mul_add(centred, scales[v], sums.get(s, t, v)));
                            }
                        }
                        dots = [[[s.splat_word(0); V]; T]; 2];
                    }
                });
            }
            sums.finish(s);
        })
    }
}

impl Grouped {
    /// Each panel's scales for the group of the block `at`.
    ///
    /// # Safety
    /// `panels` leads to `V` panels that have this block.
    #[inline(always)]
    unsafe fn scales<S: Simd, P: Panels<S>, const V: usize>(
        s: S,
        panels: P,
        at: BlockIndex,
    ) -> [S::F; V] {
        let mut scales = [s.splat(0.0); V];
        for v in 0..V {
            panels.prefetch_header(s, v, at.unit * P::UNIT_BLOCKS + at.place);
            // SAFETY: the caller's duty.
            scales[v] = unsafe { panels.scales(s, v, at, 0)[0] };
        }
        scales
    }

    /// Turns a group's product with the codes into that with `step * code - 1`, which runs from -1
    /// to 1. `last` is the group's last block of inputs.
    #[inline(always)]
    fn centred<S: Simd, P: Panels<S>>(s: S, dot: S::W, last: &Block) -> S::F {
        let step = s.splat(2.0 / f32::from(P::MAX_CODE));
        let offset = s.sub(s.splat(-0.0), s.splat(last.sum));
        s.mul_add(s.to_float(dot), s.mul(s.splat(last.scale), step), offset)
    }
}

/// For codes of up to three values, one scale a row and one a token: the sums are 32-bit integers, to
/// be scaled at the end.
pub struct Integer;

impl Tile for Integer {
    #[inline(always)]
    unsafe fn add<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
        s: S,
        panels: P,
        operands: Operands,
    ) {
        let units = operands.blocks.div_ceil(P::UNIT_BLOCKS);
        // SAFETY: the caller vouches for all that the loops below reach.
        enable!(s, unsafe {
            // Small tiles have registers for several chains of sums. The odd ones take the lifted
            // quads, and wide ones hide the four cycles that a dot product waits for its own sum.
            let lifted = const { P::LIFT > 0 && V * T <= 4 };
            let chains = if S::NARROW_SUMS {
                1 + usize::from(lifted)
            } else {
                8_usize.div_ceil(V * T).min(4)
            };
            // Each half of a narrow sum takes two products from each quad of its chain.
            let largest = usize::from(P::MAX_CODE) << if lifted { P::LIFT } else { 0 };
            let narrow_quads = chains * (i16::MAX as usize / (2 * 127 * largest));
            let run =
                if S::NARROW_SUMS { narrow_quads / (BLOCK_QUADS * P::UNIT_BLOCKS) } else { units };
            let mut first = 0;
            while first < units {
                let mut dots = [[[s.splat_word(0); V]; T]; 4];
                for unit in first..units.min(first + run) {
                    unroll!(place in [0, 1, 2, 3, 4] if < P::UNIT_BLOCKS, {
                        let block = unit * P::UNIT_BLOCKS + place;
                        if place > 0 && block >= operands.blocks {
                            break;
                        }
                        let inputs = inputs_at(operands, block);
                        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                            let (at, dots) = (BlockIndex { unit, place }, &mut dots[quad % chains]);
                            match lifted {
                                true => add_quad::<S, P, V, T, true>(s, panels, &inputs, at, quad, dots),
                                false => add_quad::<S, P, V, T, false>(s, panels, &inputs, at, quad, dots),
                            }
                        });
                    });
                }
                for t in 0..T {
                    for v in 0..V {
                        let sums = operands.skip(t, 0, v * S::LANES).sums.cast();
                        let mut total = s.load_words(sums);
                        for chain in 0..chains {
                            let lift = if lifted && chain % 2 == 1 { P::LIFT } else { 0 };
                            total = s.add_words(
                                total,
                                s.shift_right_signed(s.widen(dots[chain][t][v]), lift),
                            );
                        }
                        s.store_words(sums, total);
                    }
                }
                first += run;
            }
        })
    }
}

/// As [`Integer`], for codes up to 127 and inputs in [`crate::Rounding::BoundedToken`]. By that bound
/// a narrow sum holds a block of centred codes up to 63, or half a block of larger ones.
pub struct WideInteger;

impl Tile for WideInteger {
    #[inline(always)]
    fn subtracted_code<S: Simd>(max_code: u8) -> u8 {
        if S::NARROW_SUMS { max_code.div_ceil(2) } else { 0 }
    }

    #[inline(always)]
    unsafe fn add<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
        s: S,
        panels: P,
        operands: Operands,
    ) {
        const { assert!(P::UNIT_BLOCKS == 1 && P::MAX_CODE < 128) };
        // SAFETY: the caller vouches for all that the loops below reach.
        enable!(s, unsafe {
            let mut totals = [[[s.splat_word(0); V]; T]; 2];
            for block in 0..operands.blocks {
                let inputs = inputs_at::<T>(operands, block);
                if P::IS_UNPACKED {
                    Self::add_block::<S, P, V, T, V>(s, panels, &inputs, block, 0, &mut totals);
                    continue;
                }
                // Taking one panel's codes apart needs all the registers that are to spare.
                unroll!(v in [0, 1, 2, 3] if < V, {
                    Self::add_block::<S, P, V, T, 1>(s, panels, &inputs, block, v, &mut totals);
                });
            }
            for t in 0..T {
                for v in 0..V {
                    let sums = operands.skip(t, 0, v * S::LANES).sums.cast();
                    let own = s.add_words(totals[0][t][v], totals[1][t][v]);
                    s.store_words(sums, s.add_words(s.load_words(sums), own));
                }
            }
        })
    }
}

impl WideInteger {
    /// Adds a block of `W` panels, from the `first` on, to two chains of 32-bit sums.
    ///
    /// # Safety
    /// `panels` leads to those panels, and they have this block.
    #[inline(always)]
    unsafe fn add_block<S: Simd, P: Panels<S>, const V: usize, const T: usize, const W: usize>(
        s: S,
        panels: P,
        inputs: &[&Block; T],
        block: usize,
        first: usize,
        totals: &mut [[[S::W; V]; T]; 2],
    ) {
        let parts = if P::MAX_CODE < 64 { 1 } else { 2 };
        // A second chain hides the four cycles that a dot product waits for its own sum.
        let chains = if V * T <= 4 { 2 } else { 1 };
        let mut narrow = [[s.splat_word(0); W]; T];
        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            let mut codes = [s.splat_word(0); W];
            for w in 0..W {
                panels.prefetch(s, first + w, block, quad);
                // SAFETY: the caller's duty.
                codes[w] = unsafe { panels.quad::<false>(s, first + w, block, quad) };
            }
            let (part, place) = (quad * parts / BLOCK_QUADS, quad * parts % BLOCK_QUADS);
            for t in 0..T {
                for w in 0..W {
                    if !S::NARROW_SUMS {
                        let total = &mut totals[quad % chains][t][first + w];
                        *total = s.dot_quad(*total, codes[w], inputs[t], quad);
                        continue;
                    }
                    if place == 0 {
                        let middle = Self::subtracted_code::<S>(P::MAX_CODE);
                        narrow[t][w] = s.scale_sums(negated_sum(s, inputs[t], part, parts), middle.into());
                    }
                    narrow[t][w] = s.dot_quad(narrow[t][w], codes[w], inputs[t], quad);
                    if place + parts == BLOCK_QUADS {
                        let total = &mut totals[0][t][first + w];
                        *total = s.add_words(*total, s.widen(narrow[t][w]));
                    }
                }
            }
        });
    }
}
