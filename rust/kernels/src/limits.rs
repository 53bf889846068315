//! The simplest possible loops, which find what a machine can do at best.

use std::hint::black_box;

use crate::Isa;
use crate::simd::{Simd, lanes};

/// Reading several places at once keeps more requests to memory in flight.
const STREAMS: usize = 4;

fn read_ahead<S: Simd>(_: S) -> usize {
    S::READ_AHEAD
}

impl Isa {
    /// Reads `bytes` as fast as possible, and returns how many were read.
    pub fn read_memory(self, bytes: &[u8]) -> usize {
        // An odd number of lines keeps the streams out of each other's cache sets.
        let lines = (bytes.len() / STREAMS / 64).saturating_sub(1) | 1;
        assert!(lines * 64 * STREAMS <= bytes.len());
        dispatch!(self, |s| {
            let mut seen = s.splat_word(0);
            for line in 0..lines {
                for stream in 0..STREAMS {
                    let at = bytes.as_ptr().wrapping_add((stream * lines + line) * 64);
                    s.prefetch_weights(at.wrapping_add(read_ahead(s)));
                    for offset in (0..64).step_by(4 * lanes(s)) {
                        // SAFETY: all lines of all streams lie in `bytes`, as asserted.
                        seen = s.or(seen, unsafe { s.load_words(at.add(offset)) });
                    }
                }
            }
            black_box(seen);
        });
        lines * 64 * STREAMS
    }

    /// Runs `rounds` of byte dot products on registers, and returns the multiply-adds done.
    pub fn multiply_add_peak(self, rounds: usize) -> usize {
        const SUMS: usize = 12;
        dispatch!(self, |s| {
            let (codes, mut sums) = black_box((s.splat_word(1), [s.splat_word(1); SUMS]));
            for _ in 0..rounds {
                // Each sum is also an input, or the products would be hoisted out of the loop.
                for i in 0..SUMS {
                    sums[i] = s.dot(sums[i], codes, sums[i]);
                }
            }
            black_box(sums);
            rounds * SUMS * 4 * lanes(s)
        })
    }
}
