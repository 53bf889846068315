//! GGML's IQ1, IQ2 and IQ3 types, in which an index names a point of 4 or 8 weights in a
//! [codebook](super::codebooks). Each decoder's comment lists the block's bytes in order.
//!
//! The codes that they give index [`Levels`](citric_formats::Levels). A stored sub-scale `s` stands
//! for the odd number `2s + 1`.

use std::array;

use half::f16;

use super::bits::{BITS_OF, SuperBlock, half, planes};
use super::codebooks::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};

/// d, 64 of indices, 8 of their ninth bits, 32 of signs, 4 of sub-scale nibbles
pub fn iq3_s(block: &[u8; 110]) -> SuperBlock<8> {
    let ninth_bits = planes::<1, 1, 64>(&block[66..]);
    let point = |j: usize| IQ3_S[index(block[2 + j], ninth_bits[j])];
    let codes = signed(8, |run| (joined(point(2 * run), point(2 * run + 1)), block[74 + run]));
    (half(block), planes::<4, 1, 8>(&block[106..]).map(odd), codes)
}

/// d, 64 of indices, then for every 32 weights a word of signs and a sub-scale
pub fn iq3_xxs(block: &[u8; 98]) -> SuperBlock<8> {
    let point = |j: usize| IQ3_XXS[usize::from(block[2 + j])];
    let word = |part: usize| u32::from_le_bytes(block[66..].as_chunks().0[part]);
    let codes = signed(8, |run| {
        (joined(point(2 * run), point(2 * run + 1)), even_signs(word(run / 4) >> (run % 4 * 7)))
    });
    (half(block) / 4.0, array::from_fn(|part| odd((word(part) >> 28) as u8)), codes)
}

/// d, 32 of indices, 32 of signs, 8 of the indices' top pairs, 8 of sub-scale nibbles
pub fn iq2_s(block: &[u8; 82]) -> SuperBlock<16> {
    let tops = planes::<2, 1, 32>(&block[66..]);
    let codes = signed(4, |run| (IQ2_S[index(block[2 + run], tops[run])], block[34 + run]));
    (half(block) / 8.0, planes::<4, 1, 16>(&block[74..]).map(odd), codes)
}

/// d, 32 pairs of bytes with a 9-bit index below seven signs, 8 of sub-scale nibbles
pub fn iq2_xs(block: &[u8; 74]) -> SuperBlock<16> {
    let codes = signed(4, |run| {
        let word = pair(&block[2..], run);
        (IQ2_XS[usize::from(word & 511)], even_signs((word >> 9).into()))
    });
    (half(block) / 8.0, planes::<4, 1, 16>(&block[66..]).map(odd), codes)
}

/// d, then for every 32 weights 4 of indices and a word of signs and a sub-scale
pub fn iq2_xxs(block: &[u8; 66]) -> SuperBlock<16> {
    let words = block[2..].as_chunks::<4>().0;
    let word = |part: usize| u32::from_le_bytes(words[2 * part + 1]);
    let codes = signed(4, |run| {
        let point = IQ2_XXS[usize::from(words[run / 4 * 2][run % 4])];
        (point, even_signs(word(run / 4) >> (run % 4 * 7)))
    });
    (half(block) / 8.0, array::from_fn(|half| odd((word(half / 2) >> 28) as u8)), codes)
}

/// 32 of indices, 16 of nibbles with an index's top three bits below its shift, then 4 pairs of
/// bytes with four 3-bit sub-scales below a nibble of d
pub fn iq1_m(block: &[u8; 56]) -> SuperBlock<16> {
    let (tops, word) = (planes::<4, 1, 32>(&block[32..]), |j: usize| pair(&block[48..], j));
    let codes = signed(4, |run| (IQ1[index(block[run], tops[run] & 7)], (tops[run] >> 3) * 255));
    let scale = f16::from_bits((0..4).map(|j| word(j) >> 12 << (4 * j)).sum());
    let sub_scales = array::from_fn(|half| odd((word(half / 4) >> (half % 4 * 3)) as u8 & 7));
    (scale.to_f32() / 8.0, sub_scales, codes)
}

/// d, 32 of indices, then for every 32 weights a pair of bytes: four indices' top three bits, a
/// 3-bit sub-scale, and the shift
pub fn iq1_s(block: &[u8; 50]) -> SuperBlock<16> {
    let word = |part: usize| pair(&block[34..], part);
    let codes = signed(4, |run| {
        let top = (word(run / 4) >> (run % 4 * 3)) as u8 & 7;
        (IQ1[index(block[2 + run], top)], (word(run / 4) >> 15) as u8 * 255)
    });
    (half(block) / 8.0, array::from_fn(|half| odd((word(half / 2) >> 12) as u8 & 7)), codes)
}

/// The codes of 32 runs, given each run's point and a bit for each weight. A set bit adds `flag`.
#[inline(always)]
fn signed(flag: u64, run: impl Fn(usize) -> ([u8; 8], u8)) -> [u8; 256] {
    bytemuck::cast::<[[u8; 8]; 32], _>(array::from_fn(|index| {
        let (point, bits) = run(index);
        let flags = u64::from_le_bytes(BITS_OF[usize::from(bits)]) * flag;
        (u64::from_le_bytes(point) + flags).to_le_bytes()
    }))
}

/// The low seven bits, and an eighth that makes the number of negative weights even.
fn even_signs(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

fn joined(first: [u8; 4], second: [u8; 4]) -> [u8; 8] {
    bytemuck::cast([first, second])
}

fn index(low: u8, high: u8) -> usize {
    u16::from_le_bytes([low, high]).into()
}

fn pair(bytes: &[u8], index: usize) -> u16 {
    u16::from_le_bytes(bytes.as_chunks().0[index])
}

fn odd(stored: u8) -> i8 {
    2 * stored as i8 + 1
}
