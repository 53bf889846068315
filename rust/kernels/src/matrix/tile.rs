//! The inner loops: `V` panels times `T` tokens, summed in registers.

use super::STRIP;
use super::codes::BLOCK_QUADS;
use super::panel::Panels;
use super::scales::Rule;
use crate::arch::Simd;
use crate::inputs::Block;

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

pub trait Tile {
    /// Adds the products of `operands.blocks` blocks to the sums.
    ///
    /// # Safety
    /// There are `V` panels and `T` tokens with that many blocks, and sums for all of them.
    unsafe fn add<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
        s: S,
        panels: P,
        operands: Operands,
    );
}

/// How many dot products fit in a 16-bit sum, each half of which takes two codes.
const fn narrow_steps(max_code: u8) -> usize {
    i16::MAX as usize / (2 * 127 * max_code as usize)
}

/// Adds one quad of `V` panels times `T` tokens to `dots`.
#[inline(always)]
unsafe fn add_quad<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
    s: S,
    panels: P,
    inputs: &[&Block; T],
    [unit, place, quad]: [usize; 3],
    dots: &mut [[S::W; V]; T],
) {
    let mut codes = [s.splat_word(0); V];
    for v in 0..V {
        // SAFETY: the caller vouches for the panels and the block.
        codes[v] = unsafe { panels.quad(s, v, unit, place * BLOCK_QUADS + quad) };
    }
    for t in 0..T {
        let input = s.splat_word(inputs[t].quad(quad));
        for v in 0..V {
            dots[t][v] = match P::MAX_CODE {
                u8::MAX => s.dot_bytes(dots[t][v], codes[v], input),
                _ => s.dot(dots[t][v], codes[v], input),
            };
        }
    }
}

/// Each token's inputs for a block, which must exist.
#[inline(always)]
unsafe fn inputs_at<'a, const T: usize>(operands: Operands, block: usize) -> [&'a Block; T] {
    // SAFETY: the caller's duty.
    std::array::from_fn(|t| unsafe { &*operands.skip(t, block, 0).inputs })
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
            let mut sums = [[s.splat(0.0); V]; T];
            for t in 0..T {
                for v in 0..V {
                    sums[t][v] = s.load(operands.skip(t, 0, v * S::LANES).sums);
                }
            }
            for unit in 0..operands.blocks.div_ceil(P::UNIT_BLOCKS) {
                for v in 0..V {
                    panels.prefetch(s, v, unit);
                }
                unroll!(place in [0, 1, 2, 3, 4] if < P::UNIT_BLOCKS, {
                    let block = unit * P::UNIT_BLOCKS + place;
                    if block >= operands.blocks {
                        break;
                    }
                    Self::add_block(s, panels, &inputs_at(operands, block), [unit, place], &mut sums);
                });
            }
            for t in 0..T {
                for v in 0..V {
                    s.store(operands.skip(t, 0, v * S::LANES).sums, sums[t][v]);
                }
            }
        })
    }
}

impl Scaled {
    #[inline(always)]
    unsafe fn add_block<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
        s: S,
        panels: P,
        inputs: &[&Block; T],
        [unit, place]: [usize; 2],
        sums: &mut [[S::F; V]; T],
    ) {
        let full_bytes = P::MAX_CODE == u8::MAX;
        let scale_every =
            if P::RULE == Rule::CentredHalves { BLOCK_QUADS / 2 } else { BLOCK_QUADS };
        let narrow = S::NARROW_SUMS && !full_bytes;
        let widen_every =
            if narrow { narrow_steps(P::MAX_CODE).min(scale_every) } else { scale_every };
        let zero_code = if full_bytes && S::NARROW_SUMS { 0 } else { P::MAX_CODE.div_ceil(2) };

        let zeros = [[s.splat_word(0); V]; T];
        let (mut dots, mut wide) = (zeros, zeros);
        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            if quad.is_multiple_of(widen_every) {
                dots = zeros;
            }
            if quad.is_multiple_of(scale_every) {
                wide = zeros;
            }
            // SAFETY: the caller vouches for the panels and the block.
            unsafe { add_quad(s, panels, inputs, [unit, place, quad], &mut dots) };
            if (quad + 1).is_multiple_of(widen_every) {
                for t in 0..T {
                    for v in 0..V {
                        wide[t][v] = s.add_words(wide[t][v], if narrow { s.widen(dots[t][v]) } else { dots[t][v] });
                    }
                }
            }
            if (quad + 1).is_multiple_of(scale_every) {
                let half = quad / scale_every;
                let mut scales = [[s.splat(0.0); 2]; V];
                for v in 0..V {
                    // SAFETY: as above.
                    scales[v] = unsafe { panels.scales(s, v, unit, place) };
                }
                for t in 0..T {
                    let input_scale = s.splat(inputs[t].scale);
                    let input_sum = s.splat(if scale_every == BLOCK_QUADS { inputs[t].sum } else { inputs[t].half_sums[half] });
                    for v in 0..V {
                        let (dot, [a, b]) = (s.to_float(wide[t][v]), scales[v]);
                        sums[t][v] = if P::RULE == Rule::Affine {
                            s.mul_add(s.sub(s.mul(dot, a), s.mul(input_sum, b)), input_scale, sums[t][v])
                        } else {
                            // Whole numbers below 2²⁴, so this is exact.
                            let centred = if zero_code == 0 { dot } else { s.mul_add(input_sum, s.splat(-f32::from(zero_code)), dot) };
                            s.mul_add(centred, s.mul(scales[v][half], input_scale), sums[t][v])
                        };
                    }
                }
            }
        });
    }
}

/// For one scale a row and one a token: the sums are 32-bit integers, to be scaled at the end.
pub struct Integer;

impl Tile for Integer {
    #[inline(always)]
    unsafe fn add<S: Simd, P: Panels<S>, const V: usize, const T: usize>(
        s: S,
        panels: P,
        operands: Operands,
    ) {
        let units = operands.blocks.div_ceil(P::UNIT_BLOCKS);
        let run = if S::NARROW_SUMS {
            narrow_steps(P::MAX_CODE) / (BLOCK_QUADS * P::UNIT_BLOCKS)
        } else {
            units
        };
        // SAFETY: the caller vouches for all that the loops below reach.
        enable!(s, unsafe {
            let mut first = 0;
            while first < units {
                let mut dots = [[s.splat_word(0); V]; T];
                for unit in first..units.min(first + run) {
                    for v in 0..V {
                        panels.prefetch(s, v, unit);
                    }
                    unroll!(place in [0, 1, 2, 3, 4] if < P::UNIT_BLOCKS, {
                        let block = unit * P::UNIT_BLOCKS + place;
                        if place > 0 && block >= operands.blocks {
                            break;
                        }
                        let inputs = inputs_at(operands, block);
                        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                            add_quad(s, panels, &inputs, [unit, place, quad], &mut dots);
                        });
                    });
                }
                for t in 0..T {
                    for v in 0..V {
                        let sums = operands.skip(t, 0, v * S::LANES).sums.cast();
                        s.store_words(sums, s.add_words(s.load_words(sums), s.widen(dots[t][v])));
                    }
                }
                first += run;
            }
        })
    }
}
