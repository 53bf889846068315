//! The Hadamard transform that the inputs of a rotated matrix pass through.

use citric_formats::{HADAMARD_COLS, InputMap};

use crate::Isa;
use crate::simd::{MAX_LANES, Simd};

/// For each stage within a vector, the sign with which a lane enters its own result.
const SIGNS: [[f32; MAX_LANES]; 4] = {
    let (mut signs, mut index) = ([[1.0; MAX_LANES]; 4], 0);
    while index < 4 * MAX_LANES {
        let (stage, lane) = (index / MAX_LANES, index % MAX_LANES);
        signs[stage][lane] -= 2.0 * (lane >> stage & 1) as f32;
        index += 1;
    }
    signs
};

impl Isa {
    /// [`InputMap::apply`], with a kernel where the map has one.
    pub fn map_inputs(self, map: &InputMap, x: &[f32], out: &mut [f32]) {
        match *map {
            InputMap::Rotated { ref scales, block } if block >= MAX_LANES => {
                assert!(x.len() == scales.len() && out.len() == scales.len());
                dispatch!(self, |s| match block {
                    HADAMARD_COLS.. => rotate::<_, HADAMARD_COLS>(s, x, scales, block, out),
                    _ => rotate::<_, MAX_LANES>(s, x, scales, block, out),
                })
            }
            _ => map.apply(x, out),
        }
    }
}

/// Butterflies within each vector, then in registers among each `HELD` values, and then through memory.
#[inline(always)]
fn rotate<S: Simd, const HELD: usize>(
    s: S,
    x: &[f32],
    scales: &[f32],
    block: usize,
    out: &mut [f32],
) {
    let inputs = x.as_chunks::<HELD>().0.iter().zip(scales.as_chunks::<HELD>().0);
    for ((x, scales), out) in inputs.zip(out.as_chunks_mut::<HELD>().0) {
        let mut held = [s.splat(0.0); HELD];
        let held = &mut held[..HELD / S::LANES];
        for (index, vector) in held.iter_mut().enumerate() {
            *vector = s.mul(s.read(&x[index * S::LANES..]), s.read(&scales[index * S::LANES..]));
            unroll!(stage in [0, 1, 2, 3] if < S::LANES.ilog2() as usize, {
                *vector = s.mul_add(*vector, s.read(&SIGNS[stage]), s.swap_lanes(*vector, 1 << stage));
            });
        }
        for _ in 0..held.len().ilog2() {
            let mut before = [held[0]; HELD];
            before[..held.len()].copy_from_slice(held);
            for index in 0..held.len() / 2 {
                let (a, b) = (before[index], before[index + held.len() / 2]);
                (held[2 * index], held[2 * index + 1]) = (s.add(a, b), s.sub(a, b));
            }
        }
        for (index, &vector) in held.iter().enumerate() {
            s.write(&mut out[index * S::LANES..], vector);
        }
    }
    for stage in HELD.ilog2()..block.ilog2() {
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
