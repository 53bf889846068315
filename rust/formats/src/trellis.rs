//! Trellis codes: `N` bits for each weight choose among `2^(N + 1)` levels.
//!
//! The 32 weights of a block lie on a path. A level's index has one bit more than the code, and that
//! bit is the parity of the two neighbours' codes. So each weight can reach only half of the levels,
//! but the encoder can steer which half. This is Ungerboeck's code of four states. On Gaussian weights
//! it leaves 0.7 of the squared error of the best plain table.

use crate::BLOCK;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Trellis {
    Bits2 = 2,
    Bits3,
    Bits4,
    Bits5,
}

impl Trellis {
    pub const ALL: [Self; 4] = [Self::Bits2, Self::Bits3, Self::Bits4, Self::Bits5];

    pub const fn bits(self) -> usize {
        self as usize
    }

    /// Fitted to a Gaussian by Lloyd's algorithm. They stop at 63 where that is fine enough, since
    /// AVX2 can then add two products before it widens them.
    pub const fn levels(self) -> &'static [u8] {
        match self {
            Self::Bits2 => &[0, 14, 21, 29, 34, 42, 49, 63],
            Self::Bits3 => &[0, 9, 14, 18, 22, 25, 27, 30, 33, 36, 38, 41, 45, 49, 54, 63],
            Self::Bits4 => &[
                0, 6, 10, 13, 16, 18, 19, 21, 22, 24, 25, 26, 27, 29, 30, 31, 32, 33, 34, 36, 37,
                38, 39, 41, 42, 44, 45, 47, 50, 53, 57, 63,
            ],
            Self::Bits5 => &[
                0, 9, 16, 20, 24, 27, 30, 32, 34, 36, 38, 39, 41, 42, 44, 45, 46, 47, 49, 50, 51,
                52, 53, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72, 74,
                75, 76, 77, 78, 80, 81, 82, 83, 85, 86, 88, 89, 91, 93, 95, 97, 100, 103, 107, 111,
                118, 127,
            ],
        }
    }

    pub const fn top_level(self) -> u8 {
        self.levels()[self.levels().len() - 1]
    }

    /// The level that would stand for zero.
    pub const fn middle(self) -> f32 {
        self.top_level() as f32 / 2.0
    }

    /// The column at a place on the path. It takes every fourth, so that a shift of a word moves all
    /// the lanes of a dot product along it.
    pub const fn column(place: usize) -> usize {
        place % 8 * 4 + place / 8
    }

    /// The index of a level. The second bit is the parity of the neighbours' codes.
    pub const fn index(code: u8, parity: u8) -> usize {
        ((code >> 1) << 2 | parity << 1 | code & 1) as usize
    }

    /// A bit of each code, in the order of the path.
    #[inline(always)]
    pub fn plane(codes: &[u8; BLOCK], bit: usize) -> u32 {
        let quads = codes.as_chunks().0.iter().map(|&quad| u32::from_le_bytes(quad));
        quads.enumerate().fold(0, |plane, (at, quad)| plane | (quad >> bit & 0x0101_0101) << at)
    }

    /// The inverse of [`Self::plane`], from the lowest bit up.
    #[inline(always)]
    pub fn from_planes(planes: impl IntoIterator<Item = u32>) -> [u8; BLOCK] {
        let mut quads = [0; BLOCK / 4];
        for (bit, plane) in planes.into_iter().enumerate() {
            for (at, quad) in quads.iter_mut().enumerate() {
                *quad |= (plane >> at & 0x0101_0101) << bit;
            }
        }
        let mut codes = [0; BLOCK];
        codes.copy_from_slice(quads.map(u32::to_le_bytes).as_flattened());
        codes
    }

    /// What a block's codes stand for, before the row's scale. Beyond its ends, codes count as even.
    pub fn values(self, codes: &[u8; BLOCK]) -> [f32; BLOCK] {
        let low = Self::plane(codes, 0);
        let parities = Self::from_planes([low << 1 ^ low >> 1]);
        let level = |col: usize| self.levels()[Self::index(codes[col], parities[col])];
        std::array::from_fn(|col| f32::from(level(col)) - self.middle())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_levels_rise_and_are_symmetric() {
        for trellis in Trellis::ALL {
            let levels = trellis.levels();
            assert_eq!(levels.len(), 2 << trellis.bits());
            assert!(levels.is_sorted_by(|a, b| a < b));
            let mut pairs = levels.iter().zip(levels.iter().rev());
            assert!(pairs.all(|(low, high)| low + high == trellis.top_level()));
        }
    }

    #[test]
    fn an_odd_code_moves_its_neighbours_on_the_path() {
        let mut codes = [0; BLOCK];
        codes[1] = 0b101;
        let mut expected = [-31.5; BLOCK];
        (expected[28], expected[1], expected[5]) = (-17.5, 4.5, -17.5);
        assert_eq!(Trellis::Bits3.values(&codes), expected);
    }
}
