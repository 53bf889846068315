//! The tensors of a short convolution.

use super::binder::Binder;
use crate::model::layout::Layout;
use crate::read::source::Entry;
use crate::{Convolution, Result, Tensor};

impl Binder<'_> {
    pub fn convolution(&mut self, prefix: &str, taps: usize) -> Result<Convolution<Tensor>> {
        let (Layout { names, features, .. }, hidden) = (self.layout, self.config.hidden_size);
        let name = |name: &str| format!("{prefix}{name}");
        Ok(Convolution {
            norm: self.norm(&name(names.attention_norm), hidden)?,
            input: self.linear(
                &name(names.convolution.input),
                [3 * hidden, hidden],
                false,
                None,
            )?,
            taps: self.taps(&name(names.convolution.taps), hidden, taps)?,
            output: self.linear(&name(names.convolution.output), [hidden; 2], false, None)?,
            post_norm: self.norm_if(
                features.post_norms,
                &name(names.post_attention_norm),
                hidden,
            )?,
        })
    }

    /// Files have each channel's taps together. The result has each tap's channels together.
    pub fn taps(&mut self, stem: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        let (name, len) = (format!("{stem}.weight"), channels * taps);
        if let Some(Entry { shape, .. }) = self.entries.get_mut(&name)
            && (*shape == [channels, 1, taps] || *shape == [channels, taps])
        {
            *shape = vec![len];
        }
        let stored = self.vector(&name, len)?;
        Ok((0..len).map(|index| stored[index % channels * taps + index / channels]).collect())
    }
}
