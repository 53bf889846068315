//! Covering a strip of rows and any number of tokens with register tiles.

use super::panel::{BlockIndex, Packed, Panels, Scratch, Unpacked};
use super::scales::Scales;
use super::strip::{STRIP, Strip};
use super::tile::{Operands, Tile};
use crate::Inputs;
use crate::codes::Codes;
use crate::simd::Simd;

/// For up to this many tiles of tokens, unpacking in registers beats unpacking into the cache: the
/// arithmetic then runs while the weights arrive.
const FEW_TILES: usize = 4;

/// Writes the sums of a strip of packed panels, as `L` keeps them.
///
/// # Safety
/// `panels` leads to all the panels of a strip, each with as many blocks as a row of `inputs`.
/// `inputs` has a row of blocks for each element of `sums`. `half` is below 2.
pub unsafe fn multiply<L: Tile, S: Simd, C: Codes<S>, K: Scales>(
    s: S,
    _: L,
    panels: Packed<S, C, K>,
    half: Option<usize>,
    inputs: Inputs,
    sums: &mut [Strip],
    scratch: &mut Scratch,
) {
    sums.fill([0.0; STRIP]);
    let (tokens, blocks) = (sums.len(), panels.blocks());
    let all = Operands {
        inputs: inputs.words.as_ptr().cast(),
        stride: inputs.row_words() * size_of::<f32>(),
        blocks,
        sums: sums.as_mut_ptr().cast(),
    };
    // SAFETY: every tile below stays within the strip's panels, the blocks and the tokens.
    unsafe {
        if let Some(half) = half.filter(|_| tokens == 1) {
            for row in (half * STRIP / 2..(half + 1) * STRIP / 2).step_by(S::LANES) {
                L::add::<S, _, 1, 1>(s, panels.skip(row / S::LANES), all.skip(0, 0, row));
            }
            return;
        }
        if const { 4 * S::LANES <= STRIP } && tokens == 1 {
            // Four streams of reads are a tenth faster than two, on Zen 3.
            for panel in (0..STRIP / S::LANES).step_by(4) {
                L::add::<S, _, 4, 1>(s, panels.skip(panel), all.skip(0, 0, panel * S::LANES));
            }
            return;
        }
        // A larger tile would spill its sums, which halves the speed on Zen 4.
        let is_cramped = L::HOLDS_SUMS_OVER_UNITS && C::UNIT_BLOCKS > 1;
        let few = if is_cramped { S::TILE_TOKENS / 2 } else { FEW_TILES * S::TILE_TOKENS };
        for panel in (0..STRIP / S::LANES).step_by(2) {
            let (pair, operands) = (panels.skip(panel), all.skip(0, 0, panel * S::LANES));
            if tokens <= few || const { S::TILE_TOKENS == 1 } {
                add_tokens::<L, S, _, true>(s, pair, operands, tokens);
                continue;
            }
            let stretch = Unpacked::<Packed<S, C, K>>::CAPACITY;
            for first in (0..blocks).step_by(stretch) {
                let blocks = stretch.min(blocks - first);
                let unpacked = Unpacked::new(s, pair, first..first + blocks, scratch);
                add_tokens::<L, S, _, false>(
                    s,
                    unpacked,
                    Operands { blocks, ..operands.skip(0, first, 0) },
                    tokens,
                );
            }
        }
    }
}

/// Adds two panels' products with `tokens` tokens. Only with `EVERY_SIZE` are there tiles of 5 to 7.
///
/// # Safety
/// `pair` and `operands` meet the conditions of [`Tile::add`] for two panels and `tokens` tokens.
#[inline(always)]
unsafe fn add_tokens<L: Tile, S: Simd, P: Panels<S>, const EVERY_SIZE: bool>(
    s: S,
    mut pair: P,
    mut operands: Operands,
    mut tokens: usize,
) {
    macro_rules! tiles {
        ($($size:literal),*) => {$(
            if const { $size <= S::TILE_TOKENS && (EVERY_SIZE || !matches!($size, 5..=7)) } {
                while tokens >= $size {
                    // SAFETY: the caller vouches for the panels, and this many tokens are left.
                    unsafe { L::add::<S, P, 2, $size>(s, pair, operands) };
                    operands = operands.skip($size, 0, 0);
                    pair = pair.for_next_tile(operands.blocks);
                    tokens -= $size;
                }
            }
        )*};
    }
    tiles!(8, 7, 6, 5, 4, 3, 2, 1);
}

/// Multiplies a strip with one scale a row by inputs with one scale a token, all in integers.
///
/// # Safety
/// The arguments meet the conditions of [`multiply`].
pub unsafe fn multiply_integers<L: Tile, S: Simd, C: Codes<S>, K: Scales>(
    s: S,
    tile: L,
    panels: Packed<S, C, K>,
    half: Option<usize>,
    inputs: Inputs,
    sums: &mut [Strip],
    scratch: &mut Scratch,
) {
    // SAFETY: the caller's duty.
    unsafe { multiply(s, tile, panels, half, inputs, sums, scratch) };
    let middle = f32::from(C::MAX) / 2.0 - f32::from(L::subtracted_code::<S>(C::MAX));
    enable!(
        s,
        for (sums, row) in sums.iter_mut().zip(inputs.words.chunks_exact(inputs.row_words())) {
            let (token_scale, token_sum) = Inputs::token_scale_and_sum(row);
            for (panel, sums) in sums.chunks_exact_mut(S::LANES).enumerate() {
                // SAFETY: the chunk is one vector, and the strip has a panel for each.
                let (dots, [scales, _]) = unsafe {
                    (
                        s.load_words(sums.as_ptr().cast()),
                        panels.scales(s, panel, BlockIndex { unit: 0, place: 0 }, 0),
                    )
                };
                let centred = s.sub(s.to_float(dots), s.splat(token_sum * middle));
                s.write(sums, s.mul(centred, s.mul(scales, s.splat(token_scale))));
            }
        }
    )
}

/// Multiplies float panels, which hold a vector for each column, by rows of float inputs.
#[inline(always)]
pub fn multiply_floats<S: Simd>(
    s: S,
    panels: [&[f32]; 2],
    inputs: &[f32],
    sums: &mut [Strip],
    row: usize,
) {
    const TOKENS: usize = 4;
    let cols = panels[0].len() / S::LANES;
    for (sums, inputs) in sums.chunks_mut(TOKENS).zip(inputs.chunks(TOKENS * cols)) {
        // A short tile repeats its last token.
        let inputs: [&[f32]; TOKENS] =
            std::array::from_fn(|t| &inputs[t.min(sums.len() - 1) * cols..][..cols]);
        let mut tile = [[s.splat(0.0); 2]; TOKENS];
        let columns = panels[0].chunks_exact(S::LANES).zip(panels[1].chunks_exact(S::LANES));
        for (col, (left, right)) in (0..cols).zip(columns) {
            let weights = [s.read(left), s.read(right)];
            for t in 0..TOKENS {
                for v in 0..2 {
                    tile[t][v] = s.mul_add(weights[v], s.splat(inputs[t][col]), tile[t][v]);
                }
            }
        }
        for (sums, tile) in sums.iter_mut().zip(tile) {
            s.write(&mut sums[row..], tile[0]);
            s.write(&mut sums[row + S::LANES..], tile[1]);
        }
    }
}
