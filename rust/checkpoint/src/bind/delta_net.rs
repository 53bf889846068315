//! The tensors of a Gated DeltaNet layer.

use super::binder::Binder;
use crate::{DeltaNet, DeltaNetConfig, Linear, Result, Tensor};

impl Binder<'_> {
    pub fn delta_net(&mut self, prefix: &str, sizes: DeltaNetConfig) -> Result<DeltaNet<Tensor>> {
        let (names, layout) = (&self.layout.names.delta_net, self.layout.delta_net);
        let (hidden, heads, values) =
            (self.config.hidden_size, sizes.value_heads, sizes.value_width());
        let name = |name: &str| format!("{prefix}{name}");

        let stored_rates = self.vector(&name(names.decay_rate), heads)?.into_iter();
        let rate = |stored: f32| if layout.log_rates { stored.exp() } else { -stored };
        let alpha = self.linear(&name(names.alpha), [heads, hidden], false, None)?;
        let output = self.linear(&name(names.output), [hidden, values], false, None)?;
        let is_rotated = output.weight.input_map().is_some();
        Ok(DeltaNet {
            sizes,
            norm: self.norm(&name(self.layout.names.attention_norm), hidden)?,
            qkv: self.linear(&name(names.qkv), [sizes.channels(), hidden], false, None)?,
            convolution: self.taps(&name(names.convolution), sizes.channels(), sizes.taps)?,
            beta: self.linear(&name(names.beta), [heads, hidden], false, None)?,
            alpha: Linear { bias: Some(self.vector(&name(names.alpha_bias), heads)?), ..alpha },
            decay_rates: stored_rates.map(rate).collect(),
            // Unlike the family's other norms, this one is stored whole.
            head_norm: self
                .vector(&format!("{}.weight", name(names.head_norm)), sizes.value_dim)?,
            gate: self.linear(&name(names.gate), [values, hidden], false, None)?,
            order: layout.order,
            output,
            output_order: if is_rotated { layout.rotated_order } else { layout.order },
        })
    }
}
