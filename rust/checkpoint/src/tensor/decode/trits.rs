//! The ternary types. A code is the weight's sign plus one.

use super::bits::{BITS_OF, PAIRS_OF, TRITS_OF, half, planes};
use crate::tensor::encoding::Encoding;

/// The largest byte that five base-3 digits make.
pub const MAX_TRIT5: u8 = 242;

/// Decodes one row of a whole tensor's bytes, since some types do not keep a row together.
pub fn codes(encoding: Encoding, tensor: &[u8], row: usize, codes: &mut [u8]) {
    let row_bytes = encoding.row_bytes(codes.len());
    let stored = |row: usize| &tensor[row * row_bytes..][..row_bytes];
    match encoding {
        Encoding::Trit5 => trit5(stored(row), codes),
        Encoding::Trit8 => map(stored(row), codes, |byte| byte.wrapping_add(1)),
        // Pair k of stored row r belongs to row k * stored_rows + r.
        Encoding::BitNet2 => {
            let stored_rows = tensor.len() / row_bytes;
            let shift = 2 * (row / stored_rows);
            map(stored(row % stored_rows), codes, |byte| (byte >> shift) & 3);
        }
        // Runs of 32 bytes hold four planes, highest pair first, and pay no heed to rows.
        Encoding::I2_S => {
            let first = row * codes.len() / 32;
            for (plane, codes) in (first..).zip(codes.as_chunks_mut::<32>().0) {
                let shift = 6 - 2 * (plane % 4);
                map(&tensor[plane / 4 * 32..][..32], codes, |byte| (byte >> shift) & 3);
            }
        }
        Encoding::TQ1_0 => blocks::<54, 256>(stored(row), codes, tq1_0),
        Encoding::TQ2_0 => blocks::<66, 256>(stored(row), codes, |block, codes| {
            *codes = planes::<2, 32, 256>(block);
        }),
        Encoding::Q1_0 => blocks::<18, 128>(stored(row), codes, |block, codes| {
            look_up(&BITS_OF, &block[2..], codes);
            codes.iter_mut().for_each(|code| *code *= 2);
        }),
        Encoding::Q2_0 => blocks::<18, 64>(stored(row), codes, |block, codes| {
            look_up(&PAIRS_OF, &block[2..], codes);
        }),
        Encoding::PTQ1_0 => blocks::<28, 128>(stored(row), codes, ptq1_0),
        Encoding::Q2_0_G128 | Encoding::PQ2_0 => {
            blocks::<34, 128>(stored(row), codes, |block, codes| {
                look_up(&PAIRS_OF, &block[2..], codes);
            })
        }
        _ => unreachable!("{encoding:?} is not ternary"),
    }
}

/// A block's scale and the bytes of its codes, for the types that have a scale in each block.
pub fn split_block(encoding: Encoding, block: &[u8]) -> (f32, &[u8]) {
    match encoding {
        Encoding::TQ1_0 | Encoding::TQ2_0 | Encoding::PTQ1_0 => {
            let (codes, scale) = block.split_at(block.len() - 2);
            (half(scale), codes)
        }
        _ => (half(block), &block[2..]),
    }
}

/// Whether any 2-bit field is 3, which stands for twice the scale.
pub fn has_code_3(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |seen, byte| seen | byte & (byte >> 1)) & 0x55 != 0
}

#[inline(always)]
fn map(bytes: &[u8], codes: &mut [u8], code: impl Fn(u8) -> u8) {
    for (out, &byte) in codes.iter_mut().zip(bytes) {
        *out = code(byte);
    }
}

#[inline(always)]
fn look_up<const N: usize>(table: &[[u8; N]; 256], bytes: &[u8], codes: &mut [u8]) {
    for (codes, &byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
        *codes = table[usize::from(byte)];
    }
}

#[inline(always)]
fn blocks<const BYTES: usize, const LEN: usize>(
    bytes: &[u8],
    codes: &mut [u8],
    unpack: impl Fn(&[u8; BYTES], &mut [u8; LEN]),
) {
    for (block, codes) in bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0) {
        unpack(block, codes);
    }
}

pub fn trit5(bytes: &[u8], codes: &mut [u8]) {
    look_up(&TRITS_OF, bytes, codes);
    let last = codes.len().div_ceil(5) - 1;
    let tail = codes.as_chunks_mut::<5>().1;
    tail.copy_from_slice(&TRITS_OF[usize::from(bytes[last])][..tail.len()]);
}

/// Each byte is a base-3 fraction of 256, and digit `n` of them all makes the `n`th plane of codes.
#[inline(always)]
fn fractions(bytes: &[u8], codes: &mut [u8]) {
    for (plane, power) in codes.chunks_exact_mut(bytes.len()).zip([1, 3, 9, 27, 81]) {
        map(bytes, plane, |byte| ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8);
    }
}

#[inline(always)]
fn tq1_0(block: &[u8; 54], codes: &mut [u8; 256]) {
    fractions(&block[..32], &mut codes[..160]);
    fractions(&block[32..48], &mut codes[160..240]);
    fractions(&block[48..52], &mut codes[240..]);
}

#[inline(always)]
fn ptq1_0(block: &[u8; 28], codes: &mut [u8; 128]) {
    fractions(&block[..16], &mut codes[..80]);
    fractions(&block[16..24], &mut codes[80..120]);
    fractions(&block[24..26], &mut codes[120..]);
}
