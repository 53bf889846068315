//! How a row's codes are packed into 32-bit words.
//!
//! A *quad* is four neighbouring codes of a row, a byte each: what one lane of a dot-product
//! instruction takes. A block has eight. Packing acts on the four bytes alike.

use citric_formats::{BLOCK, Levels};

use crate::simd::Simd;

pub const BLOCK_QUADS: usize = BLOCK / 4;

/// A backend's choice of how ternary weights lie in memory.
pub trait TernaryCodes: Simd {
    type Codes: Codes<Self> + Default;
}

/// A way to pack codes, and to unpack them with the instructions of `S`.
pub trait Codes<S: Simd>: Copy {
    /// The largest byte of an unpacked quad.
    const MAX: u8;
    /// A unit is the fewest blocks that fill whole words.
    const UNIT_BLOCKS: usize;
    const UNIT_WORDS: usize;

    /// Packs a unit, or the whole blocks that are left of a row, as `put(index, word)`.
    fn pack(codes: &[u8], put: impl FnMut(usize, u32));

    /// One quad of a unit, for every row of a panel. `quad` should be a constant.
    ///
    /// # Safety
    /// `unit` points to a unit's words as [`Self::pack`] numbers them, a vector for each, and
    /// `quad` belongs to one of the blocks that were packed there.
    unsafe fn quad(self, s: S, unit: *const u8, quad: usize) -> S::W;

    /// How many bits too high [`Self::lifted_quad`] leaves the odd quads.
    const LIFT: u32 = 0;

    /// A cheaper [`Self::quad`], for a caller that sums the odd quads apart.
    ///
    /// # Safety
    /// `unit` and `quad` meet the conditions of [`Self::quad`].
    #[inline(always)]
    unsafe fn lifted_quad(self, s: S, unit: *const u8, quad: usize) -> S::W {
        // SAFETY: the caller's duty.
        unsafe { self.quad(s, unit, quad) }
    }
}

#[inline(always)]
pub fn quads(codes: &[u8]) -> impl Iterator<Item = u32> {
    codes.as_chunks().0.iter().map(|&quad| u32::from_le_bytes(quad))
}

/// Codes of `N` bits, a block in `N` words. Ternary ones stop at 2.
#[derive(Clone, Copy, Default)]
pub struct Bits<const N: usize, const TERNARY: bool = false>;

pub type TwoBitTrits = Bits<2, true>;

/// Some bits of a code: they are `mask` in the code, and lie `shift` higher in a byte of `word`.
#[derive(Clone, Copy)]
struct Field {
    word: usize,
    shift: u32,
    mask: u32,
}

impl<const N: usize, const TERNARY: bool> Bits<N, TERNARY> {
    /// Where each quad lies. In the 3-, 5- and 6-bit forms most quads lie whole in the low bits of
    /// a word, and the rest share what is left above them.
    const FIELDS: [[Field; 3]; BLOCK_QUADS] = {
        const fn field(word: usize, shift: usize, mask: u8) -> Field {
            Field { word, shift: shift as u32, mask: mask as u32 * 0x0101_0101 }
        }
        let none = field(0, 0, 0);
        let mut fields = [[none; 3]; BLOCK_QUADS];
        let (mut quad, per_word) = (0, 8 / N);
        while quad < BLOCK_QUADS {
            fields[quad][0] = field(quad / per_word, quad % per_word * N, u8::MAX >> (8 - N));
            quad += 1;
        }
        if N == 3 {
            fields[6] = [field(0, 6, 0b011), field(2, 4, 0b100), none];
            fields[7] = [field(1, 6, 0b011), field(2, 5, 0b100), none];
        } else if N == 5 {
            fields[5] = [field(0, 5, 0b00111), field(3, 2, 0b11000), none];
            fields[6] = [field(1, 5, 0b00111), field(4, 2, 0b11000), none];
            fields[7] = [field(2, 5, 0b00111), field(3, 4, 0b01000), field(4, 3, 0b10000)];
        } else if N == 6 {
            fields[6] = [field(0, 6, 0b000011), field(1, 4, 0b001100), field(2, 2, 0b110000)];
            fields[7] = [field(3, 6, 0b000011), field(4, 4, 0b001100), field(5, 2, 0b110000)];
        }
        fields
    };
}

impl<S: Simd, const N: usize, const TERNARY: bool> Codes<S> for Bits<N, TERNARY> {
    const MAX: u8 = if TERNARY { 2 } else { u8::MAX >> (8 - N) };
    const UNIT_BLOCKS: usize = 1;
    const UNIT_WORDS: usize = N;
    const LIFT: u32 = if N <= 2 { N as u32 } else { 0 };

    #[inline(always)]
    fn pack(codes: &[u8], mut put: impl FnMut(usize, u32)) {
        let mut words = [0; N];
        for (quad, fields) in quads(&codes[..BLOCK]).zip(Self::FIELDS) {
            for field in fields {
                words[field.word] |= (quad & field.mask) << field.shift;
            }
        }
        for (index, word) in words.into_iter().enumerate() {
            put(index, word);
        }
    }

    #[inline(always)]
    unsafe fn quad(self, s: S, unit: *const u8, quad: usize) -> S::W {
        let mut codes = s.splat_word(0);
        unroll!(part in [0, 1, 2] if < if N.is_power_of_two() { 1 } else { 3 }, {
            let Field { word, shift, mask } = Self::FIELDS[quad][part];
            // SAFETY: the word is one of the unit's `N`.
            let word = unsafe { s.load_words(unit.add(word * 4 * S::LANES)) };
            codes = s.or(codes, s.and(s.shift_right(word, shift), s.splat_word(mask)));
        });
        codes
    }

    /// Codes of one or two bits then need a shift for every second quad only.
    #[inline(always)]
    unsafe fn lifted_quad(self, s: S, unit: *const u8, quad: usize) -> S::W {
        // SAFETY: the caller's duty; the word is one of the unit's.
        unsafe {
            if N > 2 || quad.is_multiple_of(2) {
                return self.quad(s, unit, quad);
            }
            let Field { word, shift, mask } = Self::FIELDS[quad][0];
            let word = s.load_words(unit.add(word * 4 * S::LANES));
            s.and(s.shift_right(word, shift - N as u32), s.splat_word(mask << N))
        }
    }
}

/// Codes of `N` bits, which unpack to their entries in a table: the levels, plus the middle of
/// `0..=MAX`. Levels that allow a low `MAX` are multiplied faster on AVX2.
#[derive(Clone, Copy)]
pub struct Table<const N: usize, const MAX: u8>([u8; 16]);

impl<const N: usize, const MAX: u8> Table<N, MAX> {
    #[inline(always)]
    pub fn new(levels: Levels) -> Self {
        Self(levels.values().map(|level| MAX.div_ceil(2).wrapping_add_signed(level)))
    }
}

impl<S: Simd, const N: usize, const MAX: u8> Codes<S> for Table<N, MAX> {
    const MAX: u8 = MAX;
    const UNIT_BLOCKS: usize = 1;
    const UNIT_WORDS: usize = N;

    #[inline(always)]
    fn pack(codes: &[u8], put: impl FnMut(usize, u32)) {
        <Bits<N> as Codes<S>>::pack(codes, put);
    }

    #[inline(always)]
    unsafe fn quad(self, s: S, unit: *const u8, quad: usize) -> S::W {
        let Field { word, shift, .. } = Bits::<N>::FIELDS[quad][0];
        // SAFETY: the caller's duty; the word is one of the unit's.
        let indices = unsafe {
            match N {
                // The look-up needs no mask.
                4 => s.shift_right(s.load_words(unit.add(word * 4 * S::LANES)), shift),
                _ => Bits::<N>.quad(s, unit, quad),
            }
        };
        s.look_up(&self.0, indices)
    }
}
