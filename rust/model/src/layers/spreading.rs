//! A rotation of queries and keys that leaves their products as they are, and spreads any outsized
//! coordinate over the others. One int8 scale then suits a whole head.

use citric_checkpoint::Config;
use citric_formats::InputMap;
use citric_kernels::Floats;
use citric_kernels::attention::{CacheType, HeadLayout};

/// A Hadamard transform after fixed signs, for each size of head.
pub struct Spreading(Vec<InputMap>);

impl Spreading {
    pub fn new(config: &Config) -> Self {
        let mut sizes = Vec::from_iter(config.layers.iter().map(|layer| layer.head_dim));
        sizes.sort_unstable();
        sizes.dedup();
        let map = |size: usize| {
            let block = 1 << size.trailing_zeros();
            // Without signs, a head of equal coordinates would end up in a single one.
            let sign = |i: usize| if i * i % 67 < 33 { 1.0 } else { -1.0 };
            let scales = (0..size).map(|i| sign(i) / (block as f32).sqrt()).collect();
            InputMap::Rotated { scales, block }
        };
        Self(sizes.into_iter().map(map).collect())
    }

    /// Rotates a query or a key, if the cache is int8.
    pub fn apply(&self, layout: HeadLayout, head: &mut [f32], spare: &mut Floats) {
        if layout.cache_type == CacheType::Int8 {
            let map =
                self.0.iter().find(|map| map.cols() == head.len()).expect("each size has a map");
            spare.resize(head.len()).copy_from_slice(head);
            layout.isa.map_inputs(map, spare, head);
        }
    }
}
