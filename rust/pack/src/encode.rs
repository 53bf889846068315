//! The bits of the packed forms. The cache and `citric convert` both write them through here.

use std::array;

use citric_checkpoint::Form;
use citric_formats::{BLOCK, Trellis};
use half::f16;

/// Blocks whose scales and levels are chosen already. `None` if `form` has no such blocks.
pub fn blocks(form: Form, scales: &[f32], levels: &[[i8; BLOCK]]) -> Option<Vec<u8>> {
    let blocks = scales.iter().map(|&scale| f16::from_f32(scale)).zip(levels);
    match form {
        Form::Q4_0 => Some(blocks.flat_map(|(scale, levels)| q4_0(scale, levels)).collect()),
        Form::Q8_0 => Some(blocks.flat_map(|(scale, levels)| q8_0(scale, levels)).collect()),
        Form::Ternary { .. } | Form::MixedTernary | Form::Qtea | Form::Trellis(_) => None,
    }
}

/// The scale, then 16 bytes: byte `j` has `levels[j] + 8` low and `levels[j + 16] + 8` high.
#[inline]
pub fn q4_0(scale: f16, levels: &[i8; BLOCK]) -> [u8; 18] {
    let code = |j: usize| (levels[j] as u8).wrapping_add(8);
    let mut block = [0; 18];
    block[..2].copy_from_slice(&scale.to_le_bytes());
    for (j, byte) in block[2..].iter_mut().enumerate() {
        *byte = code(j) | code(j + 16) << 4;
    }
    block
}

/// The scale, then the levels.
#[inline]
pub fn q8_0(scale: f16, levels: &[i8; BLOCK]) -> [u8; 34] {
    let mut block = [0; 34];
    block[..2].copy_from_slice(&scale.to_le_bytes());
    block[2..].copy_from_slice(bytemuck::cast_slice(levels));
    block
}

/// Appends a row of ternary weights, whose `digit` is their sign plus one. Byte `b` is the sum of
/// `digit(weights[5b + i]) * 3^i`. The last byte is padded with zero weights.
#[inline]
pub fn trit5<T: Copy>(weights: &[T], digit: impl Fn(T) -> u8, out: &mut Vec<u8>) {
    let byte = |digits: [u8; 5]| digits.iter().rev().fold(0, |byte, digit| 3 * byte + digit);
    let (whole, tail) = weights.as_chunks::<5>();
    out.extend(whole.iter().map(|five| byte(array::from_fn(|i| digit(five[i])))));
    if !tail.is_empty() {
        out.push(byte(array::from_fn(|i| tail.get(i).map_or(1, |&weight| digit(weight)))));
    }
}

/// Writes a block of trellis codes: a little-endian word for each of their bits, the lowest first.
#[inline]
pub fn trellis(codes: &[u8; BLOCK], out: &mut [u8]) {
    for (bit, word) in out.as_chunks_mut().0.iter_mut().enumerate() {
        *word = Trellis::plane(codes, bit).to_le_bytes();
    }
}
