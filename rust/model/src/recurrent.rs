//! How a DeltaNet layer's part of a sequence's state is laid out: a share for each key head.

use citric_checkpoint::DeltaNetConfig;
use citric_kernels::Isa;
use citric_kernels::delta::{DeltaHead, MAX_PENDING};

/// The floats in a cache line. Each part of a share starts on one.
const LINE: usize = 16;

#[derive(Clone, Copy)]
pub struct StateLayout {
    pub head: DeltaHead,
    sizes: DeltaNetConfig,
}

/// What a key head and its value heads remember of a sequence.
pub struct HeadState<'a> {
    /// The position of the first token whose update is pending.
    pub first_pending: &'a mut u32,
    /// The convolution's inputs at the latest positions: see [`StateLayout::recent`].
    pub recent: &'a mut [f32],
    /// A state of [`StateLayout::head`] for each value head.
    pub matrices: &'a mut [f32],
}

impl StateLayout {
    pub fn new(isa: Isa, sizes: DeltaNetConfig) -> Self {
        Self { head: DeltaHead { isa, key_dim: sizes.key_dim, value_dim: sizes.value_dim }, sizes }
    }

    /// The bytes of one key head's share.
    pub fn bytes(self) -> usize {
        (LINE + self.recent_len() + self.sizes.group() * self.head.state_len()) * size_of::<f32>()
    }

    pub fn parts(self, share: &mut [u8]) -> HeadState<'_> {
        let (header, floats) = share.split_at_mut(LINE * size_of::<f32>());
        let (recent, matrices) = bytemuck::cast_slice_mut(floats).split_at_mut(self.recent_len());
        HeadState { first_pending: &mut bytemuck::cast_slice_mut(header)[0], recent, matrices }
    }

    /// Enough that the convolution can go back to before any pending token.
    pub fn recent_positions(self) -> usize {
        self.sizes.taps - 1 + MAX_PENDING
    }

    /// Where a position's query, key and values start in [`HeadState::recent`], which is a ring.
    pub fn recent(self, position: usize) -> usize {
        position % self.recent_positions() * self.channels()
    }

    fn recent_len(self) -> usize {
        (self.recent_positions() * self.channels()).next_multiple_of(LINE)
    }

    fn channels(self) -> usize {
        self.sizes.channels() / self.sizes.key_heads
    }
}
