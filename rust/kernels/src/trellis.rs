//! How [`Trellis`] codes lie in a panel, and become levels in registers.
//!
//! In every word, byte `b` serves column `4 quad + b`. A block of `N` bits a weight has `N` words.
//! AVX2 is bound by the work of taking them apart, so each width has the order that needs least.
//!
//! ```text
//! 2, 3 bits   word 0        each code's lowest bit, at bit `quad`: the path, in order
//!             words 1, 2    the higher bits of the even quads and of the odd ones, in pairs, as
//!                           their difference from `fields`. With 2 bits, one word serves both.
//! 4, 5 bits   words 0 to 3  a nibble for each of two quads, with the code's lowest bit on top
//!             word 4        each code's fifth bit, at bit `quad`
//! ```

use citric_formats::{BLOCK, Trellis};

use crate::codes::Codes;
use crate::simd::Simd;

const EVEN_BITS: u32 = 0x5555_5555;
const LOW_PAIRS: u32 = 0x3333_3333;

#[derive(Clone, Copy)]
pub struct TrellisCodes<const N: usize>;

impl<const N: usize> TrellisCodes<N> {
    const TRELLIS: Trellis = Trellis::ALL[N - 2];

    const fn level(code: usize, parity: usize) -> u8 {
        Self::TRELLIS.levels()[Trellis::index((code % (1 << N)) as u8, parity as u8 & 1)]
    }

    /// For `quad % 4`, the levels by the nibble that [`Self::narrow_quad`] puts together.
    const NARROW_TABLES: [[u8; 16]; 4] = {
        let (mut tables, mut at) = ([[0; 16]; 4], 0);
        while at < 64 {
            let (odd, is_swapped, low, high) = (at / 16 % 2, at >= 32, at % 4, at / 4 % 4);
            let (field, rest) = if is_swapped { (high, low) } else { (low, high) };
            let rest = if N == 2 { rest >> odd } else { rest };
            tables[at / 16][at % 16] =
                Self::level(rest << 1 | field >> odd & 1, field >> (1 - odd));
            at += 1;
        }
        tables
    };

    /// The levels by a stored nibble, the neighbours' parity and the code's fifth bit.
    const WIDE_TABLE: [u8; 64] = {
        let (mut table, mut at) = ([0; 64], 0);
        while at < 64 {
            table[at] = Self::level(at >> 5 << 4 | (at & 7) << 1 | at >> 3 & 1, at >> 4);
            at += 1;
        }
        table
    };

    #[inline(always)]
    fn narrow_words(codes: &[u8; BLOCK]) -> [u32; N] {
        let plane = |bit| Trellis::plane(codes, bit);
        let swapped = |word: u32| (word & LOW_PAIRS) << 2 | word >> 2 & LOW_PAIRS;
        let (path, second, third) = (plane(0), plane(1), plane(2));
        let (even, odd) = (path ^ path << 2 & !EVEN_BITS, path ^ path >> 2 & EVEN_BITS);
        std::array::from_fn(|word| match word {
            0 => path,
            _ if N == 2 => swapped(second) ^ path,
            1 => swapped(second & EVEN_BITS | (third & EVEN_BITS) << 1) ^ even,
            _ => swapped(second >> 1 & EVEN_BITS | third & !EVEN_BITS) ^ odd,
        })
    }

    #[inline(always)]
    fn wide_words(codes: &[u8; BLOCK]) -> [u32; N] {
        let nibbles = |quad: usize| {
            let codes = u32::from_le_bytes(codes.as_chunks().0[quad]);
            codes >> 1 & 0x0707_0707 | (codes & 0x0101_0101) << 3
        };
        std::array::from_fn(|word| match word {
            ..4 => nibbles(2 * word) | nibbles(2 * word + 1) << 4,
            _ => Trellis::plane(codes, 4),
        })
    }

    /// A quad's field stays where it is, and the other half of its nibble becomes its higher bits.
    #[inline(always)]
    fn narrow_quad<S: Simd>(s: S, word: impl Fn(usize) -> S::W, quad: usize) -> S::W {
        let (fields, differences) = (fields(s, word(0), quad % 2), word((1 + quad % 2).min(N - 1)));
        let other_half = if quad & 2 == 0 { !LOW_PAIRS } else { LOW_PAIRS };
        let nibbles = s.xor(fields, s.and(differences, s.splat_word(other_half)));
        s.look_up(&Self::NARROW_TABLES[quad % 4], s.shift_right(nibbles, quad as u32 & 4))
    }

    /// A quad's neighbours lie in the same nibble of two words, which the next quad's do too.
    #[inline(always)]
    fn wide_quad<S: Simd>(s: S, word: impl Fn(usize) -> S::W, quad: usize) -> S::W {
        let (later, odd) = (quad.div_ceil(2), quad as u32 % 2);
        let parities = match later {
            0 => s.xor(s.shift_left(word(3), 8), word(0)),
            4 => s.xor(word(3), s.shift_right(word(0), 8)),
            _ => s.xor(word(later - 1), word(later)),
        };
        let fifth_bits = if N == 5 { Some((word(4), quad as u32)) } else { None };
        let nibbles = s.shift_right(word(quad / 2), 4 * odd);
        s.look_up_wide(&Self::WIDE_TABLE, nibbles, (parities, 7 - 4 * odd), fifth_bits)
    }
}

/// A pair of bits for each even quad, or for each `odd` one. The code's lowest bit stays where the path
/// has it, and the other is the parity of its neighbours.
#[inline(always)]
fn fields<S: Simd>(s: S, path: S::W, odd: usize) -> S::W {
    let beyond = match odd {
        0 => s.and(s.shift_left(path, 2), s.splat_word(!EVEN_BITS)),
        _ => s.and(s.shift_right(path, 2), s.splat_word(EVEN_BITS)),
    };
    s.xor(path, beyond)
}

impl<S: Simd, const N: usize> Codes<S> for TrellisCodes<N> {
    const MAX: u8 = Self::TRELLIS.top_level();
    const UNIT_BLOCKS: usize = 1;
    const UNIT_WORDS: usize = N;

    #[inline(always)]
    fn pack(codes: &[u8], mut put: impl FnMut(usize, u32)) {
        let codes = codes.first_chunk().expect("a unit is a block");
        let words = if N <= 3 { Self::narrow_words(codes) } else { Self::wide_words(codes) };
        for (index, word) in words.into_iter().enumerate() {
            put(index, word);
        }
    }

    #[inline(always)]
    unsafe fn quad(self, s: S, unit: *const u8, quad: usize) -> S::W {
        let word = {
            #[inline(always)]
            // SAFETY: the caller's duty; only the unit's `N` words are asked for.
            |index: usize| unsafe { s.load_words(unit.add(index * 4 * S::LANES)) }
        };
        if N <= 3 { Self::narrow_quad(s, word, quad) } else { Self::wide_quad(s, word, quad) }
    }
}
