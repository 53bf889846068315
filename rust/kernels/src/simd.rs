//! The vector operations that every kernel is written in, and that each instruction set supplies.

use half::f16;

use crate::block::Block;

/// The most lanes that any backend has.
pub const MAX_LANES: usize = 16;

/// Vector arithmetic on 32-bit lanes.
///
/// A value of the implementing type proves that the CPU has its instructions, so arithmetic is
/// safe. Only loads and stores are `unsafe`. Their pointers may have any alignment.
pub trait Simd: Copy {
    const LANES: usize;
    /// Whether [`Self::dot`] adds up in pairs of 16-bit halves, which must be widened in time.
    const NARROW_SUMS: bool;
    /// Whether [`Self::dot_bytes`] counts each code as `code - 128`.
    const SIGNED_BYTES: bool = Self::NARROW_SUMS;
    /// Tokens in the register tile of a matrix product.
    const TILE_TOKENS: usize;

    const REGISTERS: usize = 16;

    /// How far ahead of its reads a stream of weights is prefetched, in bytes. Tuned on Zen 3.
    const READ_AHEAD: usize = 768;

    /// A float in each lane.
    type F: Copy;
    /// A word in each lane: an integer, or four bytes.
    type W: Copy;

    /// Calls `body` in a function that is compiled for these instructions. Whatever uses them
    /// must be inlined into it.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    /// Hints that the cache line will be read. Any address will do.
    fn prefetch(self, address: *const u8);

    /// Prefetches what is [`Self::READ_AHEAD`] bytes or more away.
    #[inline(always)]
    fn prefetch_weights(self, address: *const u8) {
        self.prefetch(address)
    }

    /// Loads a vector of floats.
    ///
    /// # Safety
    /// `from` is valid for reading `LANES` elements.
    unsafe fn load(self, from: *const f32) -> Self::F;

    /// Loads halves, and widens them.
    ///
    /// # Safety
    /// `from` is valid for reading `LANES` elements.
    unsafe fn load_f16(self, from: *const f16) -> Self::F;

    /// Loads signed bytes as floats.
    ///
    /// # Safety
    /// `from` is valid for reading `LANES` elements.
    unsafe fn load_i8(self, from: *const i8) -> Self::F;

    /// Bytes as [`citric_formats::e4m3`] reads them.
    ///
    /// # Safety
    /// `from` is valid for reading `LANES` elements.
    unsafe fn load_e4m3(self, from: *const u8) -> Self::F;

    /// Loads a vector of words.
    ///
    /// # Safety
    /// `from` is valid for reading `4 * LANES` bytes.
    unsafe fn load_words(self, from: *const u8) -> Self::W;

    /// Stores a vector of floats.
    ///
    /// # Safety
    /// `to` is valid for writing `LANES` elements.
    unsafe fn store(self, to: *mut f32, x: Self::F);

    /// Stores floats as the nearest halves.
    ///
    /// # Safety
    /// `to` is valid for writing `LANES` elements.
    unsafe fn store_f16(self, to: *mut f16, x: Self::F);

    /// Stores numbers within ±127, rounded as by [`Self::round`].
    ///
    /// # Safety
    /// `to` is valid for writing `LANES` elements.
    unsafe fn store_i8(self, to: *mut i8, x: Self::F);

    /// Stores a vector of words.
    ///
    /// # Safety
    /// `to` is valid for writing `4 * LANES` bytes.
    unsafe fn store_words(self, to: *mut u8, x: Self::W);

    fn splat(self, x: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// Gives `b` if either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    fn abs(self, x: Self::F) -> Self::F;
    /// To the nearest whole number, and halves to the even one.
    fn round(self, x: Self::F) -> Self::F;
    /// `2^n` for a whole `n` in `-126..=127`, and zero for -127.
    fn pow2(self, n: Self::F) -> Self::F;
    fn sum_lanes(self, x: Self::F) -> f32;
    fn max_lanes(self, x: Self::F) -> f32;
    /// Gives lane `i` the value of lane `i ^ distance`, for a constant power of two below `LANES`.
    fn swap_lanes(self, x: Self::F, distance: usize) -> Self::F;

    fn splat_word(self, x: u32) -> Self::W;
    fn first_word(self, x: Self::W) -> u32;
    fn and(self, a: Self::W, b: Self::W) -> Self::W;
    fn or(self, a: Self::W, b: Self::W) -> Self::W;
    fn xor(self, a: Self::W, b: Self::W) -> Self::W;
    fn shift_left(self, x: Self::W, bits: u32) -> Self::W;
    fn shift_right(self, x: Self::W, bits: u32) -> Self::W;
    fn shift_right_signed(self, x: Self::W, bits: u32) -> Self::W;
    fn add_words(self, a: Self::W, b: Self::W) -> Self::W;
    fn to_float(self, x: Self::W) -> Self::F;

    /// Shifts either way, so that bit `from` becomes bit `to`.
    #[inline(always)]
    fn move_bits(self, x: Self::W, from: u32, to: u32) -> Self::W {
        if from > to { self.shift_right(x, from - to) } else { self.shift_left(x, to - from) }
    }

    /// The bits of `a` where `mask` has ones, and elsewhere those of `b`.
    #[inline(always)]
    fn select_bits(self, mask: u32, a: Self::W, b: Self::W) -> Self::W {
        self.or(self.and(a, self.splat_word(mask)), self.and(b, self.splat_word(!mask)))
    }

    /// For each byte of `indices`, the entry of `table` that its low four bits name.
    fn look_up(self, table: &[u8; 16], indices: Self::W) -> Self::W;

    /// [`Self::look_up`] with one or two more bits of index. Each is given as a word and a place in
    /// its bytes, which should be a constant. Without a `sixth`, the table's halves must be equal.
    fn look_up_wide(
        self,
        table: &[u8; 64],
        low: Self::W,
        fifth: (Self::W, u32),
        sixth: Option<(Self::W, u32)>,
    ) -> Self::W;

    /// Those indices, with arbitrary bits above them.
    #[inline(always)]
    fn wide_indices(
        self,
        low: Self::W,
        fifth: (Self::W, u32),
        sixth: Option<(Self::W, u32)>,
    ) -> Self::W {
        let indices = self.select_bits(0x0f0f_0f0f, low, self.move_bits(fifth.0, fifth.1, 4));
        match sixth {
            Some((word, at)) => self.select_bits(0x1f1f_1f1f, indices, self.move_bits(word, at, 5)),
            None => indices,
        }
    }

    /// Adds to each byte of `sums` the entry of `tables[which]` that the same byte of `indices`
    /// names. Indices are below 16, no sum may overflow, and `which` should be a constant.
    fn add_entries(
        self,
        sums: Self::W,
        tables: &[[u8; 16]; 4],
        which: usize,
        indices: Self::W,
    ) -> Self::W;

    /// Adds to `sums` the dot product of each lane's four `codes`, all below 128, and signed `inputs`.
    fn dot(self, sums: Self::W, codes: Self::W, inputs: Self::W) -> Self::W;

    /// [`Self::dot`] with the same quad of inputs in every lane. `quad` should be a constant.
    #[inline(always)]
    fn dot_quad(self, sums: Self::W, codes: Self::W, inputs: &Block, quad: usize) -> Self::W {
        self.dot(sums, codes, self.splat_word(inputs.quad(quad)))
    }

    /// Subtracts sums of [`Self::dot`].
    fn sub_sums(self, a: Self::W, b: Self::W) -> Self::W;

    /// Multiplies sums of [`Self::dot`].
    fn scale_sums(self, sums: Self::W, factor: i16) -> Self::W;

    /// Turns the sums of [`Self::dot`] into 32-bit integers.
    #[inline(always)]
    fn widen(self, sums: Self::W) -> Self::W {
        sums
    }

    /// [`Self::dot_quad`] for codes that fill their byte, with 32-bit sums. No input may be -128.
    #[inline(always)]
    fn dot_bytes(self, sums: Self::W, codes: Self::W, inputs: &Block, quad: usize) -> Self::W {
        self.dot_quad(sums, codes, inputs, quad)
    }

    /// The first lanes' worth of `values`, with `padding` where they run out.
    #[inline(always)]
    fn read_or(self, values: &[f32], padding: f32) -> Self::F {
        if values.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            return unsafe { self.load(values.as_ptr()) };
        }
        let mut padded = [padding; MAX_LANES];
        padded[..values.len()].copy_from_slice(values);
        // SAFETY: no backend has more lanes than that.
        unsafe { self.load(padded.as_ptr()) }
    }

    #[inline(always)]
    fn read(self, values: &[f32]) -> Self::F {
        self.read_or(values, 0.0)
    }

    /// Writes as many lanes as `values` has room for.
    #[inline(always)]
    fn write(self, values: &mut [f32], x: Self::F) {
        if values.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            return unsafe { self.store(values.as_mut_ptr(), x) };
        }
        let mut padded = [0.0; MAX_LANES];
        // SAFETY: no backend has more lanes than that.
        unsafe { self.store(padded.as_mut_ptr(), x) };
        values.copy_from_slice(&padded[..values.len()]);
    }
}

/// [`Simd::LANES`], where a macro has the backend's value but no name for its type.
#[inline(always)]
pub fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}
