//! The small fields that stored bytes are split into.

use half::f16;

/// The scale, the sub-scales and the codes of 256 weights.
pub type SuperBlock<const SUB_SCALES: usize> = (f32, [i8; SUB_SCALES], [u8; 256]);

/// A byte's eight bits, lowest first.
pub static BITS_OF: [[u8; 8]; 256] = digit_table(2);
/// A byte's five base-3 digits, lowest first.
pub static TRITS_OF: [[u8; 5]; 256] = digit_table(3);
/// A byte's four pairs of bits, lowest first.
pub static PAIRS_OF: [[u8; 4]; 256] = digit_table(4);

const fn digit_table<const N: usize>(base: u8) -> [[u8; N]; 256] {
    let mut table = [[0; N]; 256];
    let mut byte = 0;
    while byte < 256 {
        let (mut rest, mut place) = (byte as u8, 0);
        while place < N {
            table[byte][place] = rest % base;
            rest /= base;
            place += 1;
        }
        byte += 1;
    }
    table
}

/// Splits runs of `N` bytes into fields of `BITS`: field `k` of byte `j` goes to `k * N + j`.
#[inline(always)]
pub fn planes<const BITS: usize, const N: usize, const LEN: usize>(bytes: &[u8]) -> [u8; LEN] {
    let mut fields = [0; LEN];
    let runs = bytes[..LEN * BITS / 8].as_chunks::<N>().0;
    for (run, fields) in runs.iter().zip(fields.chunks_exact_mut(N * 8 / BITS)) {
        for (k, plane) in fields.as_chunks_mut::<N>().0.iter_mut().enumerate() {
            for (field, byte) in plane.iter_mut().zip(run) {
                *field = (byte >> (k * BITS)) & ((1 << BITS) - 1);
            }
        }
    }
    fields
}

/// The `f16` that `bytes` starts with.
#[inline(always)]
pub fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}
