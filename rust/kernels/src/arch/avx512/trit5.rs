//! Five ternary codes in a byte, taken apart with byte permutes.
//!
//! ```text
//! byte = c0 + 3 c1 + 9 c2 + 27 c3 + 84 c4        where ck belongs to quad 5 word + k
//! ```
//!
//! The last factor is 84, not 81, so that the byte's top six bits alone tell `c4`: a 64-entry
//! look-up. What is left is below 81, and a 128-entry look-up turns it into four 2-bit fields.
//! Five vectors of codes cost nine instructions.

use std::arch::x86_64::*;

use super::Avx512;
use crate::codes::{Codes, TernaryCodes, quads};
use crate::simd::Simd;

const FACTORS: [u32; 5] = [1, 3, 9, 27, 84];

/// `c4 * times`, by the top six bits of a byte.
const fn last_code(times: u8) -> [u8; 64] {
    let mut table = [0; 64];
    let mut top = 0;
    while top < 63 {
        table[top] = (4 * top / FACTORS[4] as usize) as u8 * times;
        top += 1;
    }
    table
}

/// `c0` to `c3` in two bits each, by `byte - 84 c4`.
const FIELDS: [[u8; 64]; 2] = {
    let mut table = [[0; 64]; 2];
    let mut rest: u8 = 0;
    while rest < 81 {
        let fields = (rest % 3) | (rest / 3 % 3) << 2 | (rest / 9 % 3) << 4 | (rest / 27) << 6;
        table[rest as usize / 64][rest as usize % 64] = fields;
        rest += 1;
    }
    table
};

#[derive(Clone, Copy, Default)]
pub struct Trit5;

impl TernaryCodes for Avx512 {
    type Codes = Trit5;
}

impl Codes<Avx512> for Trit5 {
    const MAX: u8 = 2;
    const UNIT_BLOCKS: usize = 5;
    const UNIT_WORDS: usize = 8;

    #[inline(always)]
    fn pack(codes: &[u8], mut put: impl FnMut(usize, u32)) {
        for (word, codes) in codes.chunks(4 * FACTORS.len()).enumerate() {
            put(word, quads(codes).zip(FACTORS).map(|(quad, factor)| quad * factor).sum());
        }
    }

    #[inline(always)]
    unsafe fn quad(self, s: Avx512, unit: *const u8, quad: usize) -> __m512i {
        // SAFETY: `s` proves the instructions, the caller vouches for the unit, and each table is
        // one vector long.
        unsafe {
            let bytes = s.load_words(unit.add(quad / 5 * 64));
            // The permute ignores the two bits that come in from the next byte.
            let top = _mm512_srli_epi16::<2>(bytes);
            if quad % 5 == 4 {
                return _mm512_permutexvar_epi8(
                    top,
                    s.load_words(const { &last_code(1) }.as_ptr()),
                );
            }
            let last =
                _mm512_permutexvar_epi8(top, s.load_words(const { &last_code(84) }.as_ptr()));
            let (low, high) = (s.load_words(FIELDS[0].as_ptr()), s.load_words(FIELDS[1].as_ptr()));
            let fields = _mm512_permutex2var_epi8(low, _mm512_sub_epi8(bytes, last), high);
            // A bit matrix whose last two rows pick a field: a shift and a mask in one instruction.
            let pick = (0x0102_u64 << 48 << (2 * (quad % 5))) as i64;
            _mm512_gf2p8affine_epi64_epi8::<0>(fields, _mm512_set1_epi64(pick))
        }
    }
}
