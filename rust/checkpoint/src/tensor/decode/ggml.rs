//! GGML's block types of 2 to 8 bits. Each decoder's comment lists the block's bytes in order.
//!
//! `d` and `m` are `f16`. All of these types spread their bit fields as [`planes`] describes.

use std::array;

use citric_formats::CodedRow;

use super::bits::{BITS_OF, half, planes};
use crate::tensor::encoding::Encoding;

/// The values of the non-linear 4-bit codes.
const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

pub fn codes(encoding: Encoding, bytes: &[u8], row: &mut CodedRow) {
    match encoding {
        // d, 16 of nibbles
        Encoding::Q4_0 => scaled::<18>(bytes, row, planes::<4, 16, 32>),
        // d, 4 of fifth bits, 16 of nibbles
        Encoding::Q5_0 => scaled::<22>(bytes, row, five_bits),
        // d, 32 signed
        Encoding::Q8_0 => scaled::<34>(bytes, row, |bytes| array::from_fn(|j| bytes[j] ^ 0x80)),
        // d, 16 of nibbles
        Encoding::IQ4_NL => scaled::<18>(bytes, row, |bytes| iq4(bytes).map(|q| q as u8 ^ 0x80)),
        // d, m, 12 of sub-scales, 128 of nibbles
        Encoding::Q4_K => affine::<144>(bytes, row, planes::<4, 32, 256>),
        // d, m, 12 of sub-scales, 32 of fifth bits, 128 of nibbles
        Encoding::Q5_K => affine::<176>(bytes, row, |bytes| {
            join::<4, 256>(planes::<4, 32, 256>(&bytes[32..]), planes::<1, 32, 256>(bytes))
        }),
        Encoding::Q3_K => two_level(bytes, row, q3_k),
        Encoding::Q6_K => two_level(bytes, row, q6_k),
        _ => unreachable!("{encoding:?} is not a block type with a format"),
    }
}

pub fn floats(encoding: Encoding, bytes: &[u8], out: &mut [f32]) {
    let (weights, block_bytes) = encoding.block();
    for (block, out) in bytes.chunks_exact(block_bytes).zip(out.chunks_exact_mut(weights)) {
        match encoding {
            // d, m, then as Q4_0 and Q5_0
            Encoding::Q4_1 => {
                line(&planes::<4, 16, 32>(&block[4..]), half(block), half(&block[2..]), out)
            }
            Encoding::Q5_1 => line(&five_bits(&block[4..]), half(block), half(&block[2..]), out),
            Encoding::Q2_K => q2_k(block, out),
            Encoding::IQ4_XS => iq4_xs(block, out),
            _ => unreachable!("{encoding:?} is decoded through its format"),
        }
    }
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

fn iq4(bytes: &[u8]) -> [i8; 32] {
    planes::<4, 16, 32>(bytes).map(|code| IQ4_LEVELS[usize::from(code)])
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

type Q6Block = (f32, [i8; 16], [u8; 256]);

#[inline(always)]
fn two_level<const BYTES: usize>(
    bytes: &[u8],
    row: &mut CodedRow,
    unpack: impl Fn(&[u8; BYTES]) -> Q6Block,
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
fn q6_k(block: &[u8; 210]) -> Q6Block {
    let codes = join::<4, 256>(planes::<4, 64, 256>(block), planes::<2, 32, 256>(&block[128..]));
    (half(&block[208..]), array::from_fn(|j| block[192 + j] as i8), codes)
}

/// 32 of third bits, 64 of pairs, 8 of sub-scale nibbles, 4 of their top pairs, d
fn q3_k(block: &[u8; 110]) -> Q6Block {
    let codes = join::<2, 256>(planes::<2, 32, 256>(&block[32..]), planes::<1, 32, 256>(block));
    let sub_scales =
        join::<4, 16>(planes::<4, 8, 16>(&block[96..]), planes::<2, 4, 16>(&block[104..]));
    // Zero is code 4 here, and 32 in the 6-bit format.
    (half(&block[108..]), sub_scales.map(|scale| scale as i8 - 32), codes.map(|code| code + 28))
}

/// 16 of sub-scale and sub-min nibbles, 64 of pairs, d, m
fn q2_k(block: &[u8], out: &mut [f32]) {
    let (d, m) = (half(&block[80..]), half(&block[82..]));
    let codes = planes::<2, 32, 256>(&block[16..]);
    for ((codes, out), sub) in codes.chunks(16).zip(out.chunks_mut(16)).zip(block) {
        line(codes, d * f32::from(sub & 15), -m * f32::from(sub >> 4), out);
    }
}

/// d, 2 of sub-scale top pairs, 4 of their nibbles, 128 of nibbles
fn iq4_xs(block: &[u8], out: &mut [f32]) {
    let sub_scales = join::<4, 8>(planes::<4, 1, 8>(&block[4..]), planes::<2, 1, 8>(&block[2..]));
    for ((bytes, out), sub) in block[8..].chunks(16).zip(out.chunks_mut(32)).zip(sub_scales) {
        let scale = half(block) * (f32::from(sub) - 32.0);
        for (out, level) in out.iter_mut().zip(iq4(bytes)) {
            *out = scale * f32::from(level);
        }
    }
}

fn line(codes: &[u8], slope: f32, offset: f32, out: &mut [f32]) {
    for (out, &code) in out.iter_mut().zip(codes) {
        *out = slope * f32::from(code) + offset;
    }
}
