//! Trellis codes, which a file holds as bit planes.

use citric_formats::Trellis;

pub fn codes(trellis: Trellis, bytes: &[u8], codes: &mut [u8]) {
    let blocks = bytes.as_chunks().0.chunks_exact(trellis.bits());
    for (codes, planes) in codes.as_chunks_mut().0.iter_mut().zip(blocks) {
        *codes = Trellis::from_planes(planes.iter().map(|&plane| u32::from_le_bytes(plane)));
    }
}
