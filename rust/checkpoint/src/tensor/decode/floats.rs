//! The types that are read as floats.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::tensor::encoding::Encoding;

/// Decodes the types for which [`Encoding::is_float`] holds.
pub fn floats(encoding: Encoding, bytes: &[u8], out: &mut [f32]) {
    match encoding {
        Encoding::F32 => convert(bytes, out, f32::from_le_bytes),
        Encoding::BF16 => convert(bytes, out, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
        Encoding::F16 => match bytemuck::try_cast_slice::<u8, f16>(bytes) {
            Ok(halves) => halves.convert_to_f32_slice(out),
            Err(_) => convert(bytes, out, |pair| f16::from_le_bytes(pair).to_f32()),
        },
        _ => unreachable!("{encoding:?} is decoded through its format"),
    }
}

fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
    for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = value(bytes);
    }
}
