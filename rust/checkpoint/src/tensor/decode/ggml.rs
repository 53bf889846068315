//! GGML's block types of 2 to 8 bits. Each decoder's comment lists the block's bytes in order.
//!
//! `d` and `m` are `f16`. All of these types spread their bit fields as [`planes`] describes.

use std::array;

use citric_formats::CodedRow;

use super::bits::{BITS_OF, SuperBlock, half, planes};
use super::lattice;
use crate::tensor::encoding::Encoding;

pub fn codes(encoding: Encoding, bytes: &[u8], row: &mut CodedRow) {
    match encoding {
        // d, 16 of nibbles
        Encoding::Q4_0 | Encoding::IQ4_NL => scaled::<18>(bytes, row, planes::<4, 16, 32>),
        // d, 4 of fifth bits, 16 of nibbles
        Encoding::Q5_0 => scaled::<22>(bytes, row, five_bits),
        // d, 32 signed
        Encoding::Q8_0 => scaled::<34>(bytes, row, |bytes| array::from_fn(|j| bytes[j] ^ 0x80)),
        // d, m, then as Q4_0 and Q5_0
        Encoding::Q4_1 => with_min::<20>(bytes, row, planes::<4, 16, 32>),
        Encoding::Q5_1 => with_min::<24>(bytes, row, five_bits),
        // an exponent, 16 of nibbles
        Encoding::MXFP4 => {
            for (index, block) in bytes.as_chunks::<17>().0.iter().enumerate() {
                row.scales[index] = fp4_scale(block[0]);
                row.codes.as_chunks_mut().0[index] = planes::<4, 16, 32>(&block[1..]);
            }
        }
        Encoding::Fp4Pairs => {
            for (codes, byte) in row.codes.as_chunks_mut().0.iter_mut().zip(bytes) {
                *codes = [byte & 15, byte >> 4];
            }
        }
        Encoding::Q2_K => q2_k(bytes, row),
        // d, m, 12 of sub-scales, 128 of nibbles
        Encoding::Q4_K => affine::<144>(bytes, row, planes::<4, 32, 256>),
        // d, m, 12 of sub-scales, 32 of fifth bits, 128 of nibbles
        Encoding::Q5_K => affine::<176>(bytes, row, |bytes| {
            join::<4, 256>(planes::<4, 32, 256>(&bytes[32..]), planes::<1, 32, 256>(bytes))
        }),
        Encoding::Q3_K => two_level(bytes, row, q3_k),
        Encoding::Q6_K => two_level(bytes, row, q6_k),
        Encoding::IQ4_XS => two_level(bytes, row, iq4_xs),
        Encoding::IQ3_S => two_level(bytes, row, lattice::iq3_s),
        Encoding::IQ3_XXS => two_level(bytes, row, lattice::iq3_xxs),
        Encoding::IQ2_S => two_level(bytes, row, lattice::iq2_s),
        Encoding::IQ2_XS => two_level(bytes, row, lattice::iq2_xs),
        Encoding::IQ2_XXS => two_level(bytes, row, lattice::iq2_xxs),
        Encoding::IQ1_M => two_level(bytes, row, lattice::iq1_m),
        Encoding::IQ1_S => two_level(bytes, row, lattice::iq1_s),
        _ => unreachable!("{encoding:?} is not a block type with a format"),
    }
}

/// `2^(exponent - 127)`, halved since the levels are doubled.
pub fn fp4_scale(exponent: u8) -> f32 {
    f64::from_bits((u64::from(exponent) + 1023 - 128) << 52) as f32
}

#[inline(always)]
fn join<const SHIFT: usize, const LEN: usize>(mut low: [u8; LEN], high: [u8; LEN]) -> [u8; LEN] {
    for (low, high) in low.iter_mut().zip(high) {
        *low |= high << SHIFT;
    }
    low
}

#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; 32] {
    // Eight codes at a time, in a word.
    let mut codes = [0; 32];
    for (j, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        let low = u64::from_le_bytes(bytes[4..20].as_chunks().0[j % 2]) >> (j / 2 * 4);
        let high = u64::from_le_bytes(BITS_OF[usize::from(bytes[j])]) << 4;
        *codes = (low & 0x0F0F_0F0F_0F0F_0F0F | high).to_le_bytes();
    }
    codes
}

#[inline(always)]
fn scaled<const BYTES: usize>(
    bytes: &[u8],
    row: &mut CodedRow,
    unpack: impl Fn(&[u8]) -> [u8; 32],
) {
    let outputs = row.codes.as_chunks_mut().0.iter_mut().zip(&mut row.scales);
    for (block, (codes, scale)) in bytes.as_chunks::<BYTES>().0.iter().zip(outputs) {
        *scale = half(block);
        *codes = unpack(&block[2..]);
    }
}

#[inline(always)]
fn with_min<const BYTES: usize>(
    bytes: &[u8],
    row: &mut CodedRow,
    unpack: impl Fn(&[u8]) -> [u8; 32],
) {
    for (index, block) in bytes.as_chunks::<BYTES>().0.iter().enumerate() {
        (row.scales[index], row.mins[index]) = (half(block), -half(&block[2..]));
        row.codes.as_chunks_mut().0[index] = unpack(&block[4..]);
    }
}

#[inline(always)]
fn affine<const BYTES: usize>(
    bytes: &[u8],
    row: &mut CodedRow,
    unpack: impl Fn(&[u8]) -> [u8; 256],
) {
    for (index, block) in bytes.as_chunks::<BYTES>().0.iter().enumerate() {
        row.scales[index] = half(block);
        row.mins[index] = half(&block[2..]);
        // Bytes 4..8 hold the first four 6-bit scales, and 8..12 the mins. Their spare top bits
        // and the nibbles of 12..16 make up the other four.
        let six_bits = |first: usize, shift: usize| -> [i8; 8] {
            array::from_fn(|j| match j {
                0..4 => block[first + j] & 63,
                _ => (block[8 + j] >> shift) & 15 | (block[first + j - 4] >> 6) << 4,
            } as i8)
        };
        row.sub_scales.as_chunks_mut().0[index] = six_bits(4, 0);
        row.sub_mins.as_chunks_mut().0[index] = six_bits(8, 4);
        row.codes.as_chunks_mut().0[index] = unpack(&block[16..]);
    }
}

#[inline(always)]
fn two_level<const BYTES: usize, const SUB_SCALES: usize>(
    bytes: &[u8],
    row: &mut CodedRow,
    unpack: impl Fn(&[u8; BYTES]) -> SuperBlock<SUB_SCALES>,
) {
    for (index, block) in bytes.as_chunks().0.iter().enumerate() {
        (
            row.scales[index],
            row.sub_scales.as_chunks_mut().0[index],
            row.codes.as_chunks_mut().0[index],
        ) = unpack(block);
    }
}

/// 128 of nibbles, 64 of top pairs, 16 signed sub-scales, d
#[inline(always)]
fn q6_k(block: &[u8; 210]) -> SuperBlock<16> {
    let codes = join::<4, 256>(planes::<4, 64, 256>(block), planes::<2, 32, 256>(&block[128..]));
    (half(&block[208..]), array::from_fn(|j| block[192 + j] as i8), codes)
}

/// 32 of third bits, 64 of pairs, 8 of sub-scale nibbles, 4 of their top pairs, d
fn q3_k(block: &[u8; 110]) -> SuperBlock<16> {
    let codes = join::<2, 256>(planes::<2, 32, 256>(&block[32..]), planes::<1, 32, 256>(block));
    let sub_scales =
        join::<4, 16>(planes::<4, 8, 16>(&block[96..]), planes::<2, 4, 16>(&block[104..]));
    (half(&block[108..]), sub_scales.map(|scale| scale as i8 - 32), codes)
}

/// 16 of sub-scale and sub-min nibbles, 64 of pairs, d, m
fn q2_k(bytes: &[u8], row: &mut CodedRow) {
    for (index, block) in bytes.as_chunks::<84>().0.iter().enumerate() {
        (row.scales[index], row.mins[index]) = (half(&block[80..]), half(&block[82..]));
        row.sub_scales.as_chunks_mut::<16>().0[index] = array::from_fn(|j| block[j] as i8 & 15);
        row.sub_mins.as_chunks_mut::<16>().0[index] = array::from_fn(|j| (block[j] >> 4) as i8);
        row.codes.as_chunks_mut().0[index] = planes::<2, 32, 256>(&block[16..]);
    }
}

/// d, 2 of sub-scale top pairs, 4 of their nibbles, 128 of nibbles
fn iq4_xs(block: &[u8; 136]) -> SuperBlock<8> {
    let sub_scales = join::<4, 8>(planes::<4, 1, 8>(&block[4..]), planes::<2, 1, 8>(&block[2..]));
    (half(block), sub_scales.map(|scale| scale as i8 - 32), planes::<4, 16, 256>(&block[8..]))
}
