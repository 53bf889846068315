//! How [`Trellis`] codes lie in a panel, and become levels in registers.
//!
//! In every word, byte `b` serves column `4 quad + b`. A block of `N` bits a weight has `N` words:
//!
//! ```text
//! word 0      each code's lowest bit, at bit `quad`: the path, in order
//! words 1, 2  its next two bits, for the even quads and for the odd ones
//! words 3, 4  its last two, likewise
//! ```
//!
//! Where only one of two bits exists, one word holds it as word 0 does.

use citric_formats::{BLOCK, Trellis};

use crate::codes::Codes;
use crate::simd::Simd;

const EVEN_BITS: u32 = 0x5555_5555;

#[derive(Clone, Copy)]
pub struct TrellisCodes<const N: usize>;

impl<const N: usize> TrellisCodes<N> {
    const TRELLIS: Trellis = Trellis::ALL[N - 2];

    /// The levels, repeated so that the bits above an index do not matter.
    const TABLE: [u8; 64] = {
        let (levels, mut table, mut index) = (Self::TRELLIS.levels(), [0; 64], 0);
        while index < table.len() {
            table[index] = levels[index % levels.len()];
            index += 1;
        }
        table
    };

    /// The word that has a quad's bits `first` and `first + 1`, and where they start in a byte.
    #[inline(always)]
    const fn field(first: usize, quad: usize) -> (usize, u32) {
        if first + 1 < N { (first + quad % 2, quad as u32 & !1) } else { (first, quad as u32) }
    }
}

impl<S: Simd, const N: usize> Codes<S> for TrellisCodes<N> {
    const MAX: u8 = Self::TRELLIS.top_level();
    const UNIT_BLOCKS: usize = 1;
    const UNIT_WORDS: usize = N;

    #[inline(always)]
    fn pack(codes: &[u8], mut put: impl FnMut(usize, u32)) {
        let codes: &[u8; BLOCK] = codes.first_chunk().expect("a unit is a block");
        let mut words: [u32; N] = std::array::from_fn(|bit| Trellis::plane(codes, bit));
        for [low, high] in words[1..].as_chunks_mut().0 {
            let even = *low & EVEN_BITS | (*high & EVEN_BITS) << 1;
            (*low, *high) = (even, *low >> 1 & EVEN_BITS | *high & !EVEN_BITS);
        }
        for (index, word) in words.into_iter().enumerate() {
            put(index, word);
        }
    }

    /// Most of the work is shared: the fields by four quads, and the nibbles by two.
    #[inline(always)]
    unsafe fn quad(self, s: S, unit: *const u8, quad: usize) -> S::W {
        // SAFETY: the caller's duty; the word is one of the unit's `N`.
        let path = unsafe { s.load_words(unit) };
        // Two bits for each quad of this one's parity: its lowest bit, and its neighbours' parity.
        let odd = quad as u32 % 2;
        let before = s.and(s.shift_left(path, 2 - odd), s.splat_word(!EVEN_BITS));
        let fields = s.xor(s.shift_right(path, odd), before);

        let (word, at) = Self::field(1, quad % 4);
        // SAFETY: as above.
        let middle = s.move_bits(unsafe { s.load_words(unit.add(word * 4 * S::LANES)) }, at, 2);
        let nibbles = s.select_bits(0x3333_3333, s.shift_right(fields, quad as u32 & 2), middle);
        let indices = s.shift_right(nibbles, quad as u32 & 4);
        if N <= 3 {
            return s.look_up(Self::TABLE.first_chunk().expect("it has 64"), indices);
        }
        let (word, at) = Self::field(3, quad);
        // SAFETY: as above.
        let high = unsafe { s.load_words(unit.add(word * 4 * S::LANES)) };
        s.look_up_wide(&Self::TABLE, indices, high, at..at + N as u32 - 3)
    }
}
