//! The Hadamard transform that the inputs of a rotated matrix pass through.

use citric_formats::InputMap;

use crate::Isa;
use crate::simd::{MAX_LANES, Simd};

/// Sylvester's matrix. Its top left corners are the smaller ones.
const SYLVESTER: [[f32; MAX_LANES]; MAX_LANES] = {
    let (mut rows, mut index) = ([[1.0; MAX_LANES]; MAX_LANES], 0);
    while index < MAX_LANES * MAX_LANES {
        let (row, col) = (index / MAX_LANES, index % MAX_LANES);
        rows[row][col] -= 2.0 * ((row & col).count_ones() % 2) as f32;
        index += 1;
    }
    rows
};

impl Isa {
    /// [`InputMap::apply`], with a kernel where the map has one.
    pub fn map_inputs(self, map: &InputMap, x: &[f32], out: &mut [f32]) {
        match *map {
            InputMap::Rotated { ref scales, block } if block >= MAX_LANES => {
                assert!(x.len() == scales.len() && out.len() == scales.len());
                let inputs = x.chunks_exact(block).zip(scales.chunks_exact(block));
                dispatch!(self, |s| for ((x, scales), out) in
                    inputs.zip(out.chunks_exact_mut(block))
                {
                    rotate(s, x, scales, out);
                })
            }
            _ => map.apply(x, out),
        }
    }
}

/// Within a vector it multiplies by the matrix, which needs no shuffles. Butterflies do the rest.
#[inline(always)]
fn rotate<S: Simd>(s: S, x: &[f32], scales: &[f32], out: &mut [f32]) {
    let inputs = x.chunks_exact(S::LANES).zip(scales.chunks_exact(S::LANES));
    for ((x, scales), out) in inputs.zip(out.chunks_exact_mut(S::LANES)) {
        s.write(out, s.mul(s.read(x), s.read(scales)));
    }
    for vector in out.chunks_exact_mut(S::LANES) {
        let mut sums = [s.splat(0.0); 4];
        for lane in 0..S::LANES {
            sums[lane % 4] =
                s.mul_add(s.splat(vector[lane]), s.read(&SYLVESTER[lane]), sums[lane % 4]);
        }
        s.write(vector, s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3])));
    }
    for stage in S::LANES.ilog2()..out.len().ilog2() {
        for pair in out.chunks_exact_mut(2 << stage) {
            let (first, second) = pair.split_at_mut(1 << stage);
            for (a, b) in first.chunks_exact_mut(S::LANES).zip(second.chunks_exact_mut(S::LANES)) {
                let (x, y) = (s.read(a), s.read(b));
                s.write(a, s.add(x, y));
                s.write(b, s.sub(x, y));
            }
        }
    }
}
