//! A block of activations, rounded to int8: the input of every integer kernel.

use bytemuck::{Pod, Zeroable};
use citric_formats::{BLOCK, GROUP};

pub const GROUP_BLOCKS: usize = GROUP / BLOCK;

/// 32 activations, each `scale * values[i]`.
///
/// A weight is `code - middle`, but dot-product instructions take unsigned codes. A kernel therefore
/// multiplies by the codes as they are, and corrects the result with the sums that are kept here.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub values: [i8; BLOCK],
    pub scale: f32,
    /// Of the activations, scale included. Where blocks are rounded in groups, this is the only
    /// sum that is set: in a group's last block, for all of it.
    pub sum: f32,
    /// Minus the sum of the values, in the form in which `Simd::dot` keeps its sums.
    pub negated_sum: u32,
    /// The same for the first 16 values, for formats with a scale for each half of a block.
    pub negated_first_half: u32,
}

impl Block {
    /// Values `4 quad` to `4 quad + 3`.
    #[inline(always)]
    pub fn quad(&self, quad: usize) -> u32 {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&self.values[4 * quad..][..4]))
    }
}
