//! The tensors of a mixture of experts. However a file stacks them, each expert gets its own.

use citric_formats::BLOCK;

use super::binder::Binder;
use crate::model::layout::Layout;
use crate::read::checks::finite_values;
use crate::tensor::rows::RowOrder;
use crate::{
    Encoding, Error, Expert, Experts, ExpertsConfig, Linear, Norm, Result, Router, Tensor,
};

impl Binder<'_> {
    /// `mlp_size` is that of the MLP beside them, or 0.
    pub fn experts(
        &mut self,
        prefix: &str,
        sizes: ExpertsConfig,
        mlp_size: usize,
    ) -> Result<Experts<Tensor>> {
        let (Layout { names, features, .. }, hidden) = (self.layout, self.config.hidden_size);
        let (own, is_separate) = (names.experts, features.separate_experts);
        let name = |name: &str| format!("{prefix}{name}");

        let mlp_norm = self.norm(&name(names.mlp_norm), hidden)?;
        let (shared_names, shared_norm) =
            if is_separate { (names.mlp, Some(own.post_mlp_norm)) } else { (own.shared, None) };
        let shared = (mlp_size > 0)
            .then(|| self.mlp(prefix, shared_names, mlp_size, mlp_norm.clone(), shared_norm));
        let shared_gate =
            (mlp_size > 0 && !is_separate).then(|| self.vector(&name(own.shared_gate), hidden));
        Ok(Experts {
            sizes,
            router: self.router(prefix, sizes.count, &mlp_norm)?,
            norm: self.norm_if(is_separate, &name(own.norm), hidden)?.unwrap_or(mlp_norm),
            experts: self.each_expert(&name(own.prefix), sizes)?,
            sum_norm: self.norm_if(is_separate, &name(own.post_norm), hidden)?,
            shared: shared.transpose()?,
            shared_gate: shared_gate.transpose()?,
            post_norm: self.norm_if(features.post_norms, &name(names.post_mlp_norm), hidden)?,
        })
    }

    fn router(&mut self, prefix: &str, count: usize, mlp_norm: &Norm) -> Result<Router<Tensor>> {
        let (Layout { names, features, .. }, hidden) = (self.layout, self.config.hidden_size);
        let name = |name: &str| format!("{prefix}{name}");
        let mut vector_if =
            |present: bool, end, len| present.then(|| self.vector(&name(end), len)).transpose();
        // In GGUF this has the name of a factor on the matrix, so it is taken first.
        let norm = match vector_if(features.separate_experts, names.experts.router_scale, hidden)? {
            Some(scales) => scales.iter().map(|scale| scale / (hidden as f32).sqrt()).collect(),
            None => mlp_norm.clone(),
        };
        let choice_bias = vector_if(features.choice_bias, names.experts.choice_bias, count)?;
        let scales = vector_if(features.separate_experts, names.experts.expert_scales, count)?;
        let Linear { weight, bias } =
            self.linear(&name(names.experts.router), [count, hidden], features.mlp_bias, None)?;
        Ok(Router {
            norm,
            logits: Linear { weight: weight.in_floats(), bias },
            choice_bias,
            scales,
        })
    }

    fn each_expert(&mut self, prefix: &str, sizes: ExpertsConfig) -> Result<Vec<Expert<Tensor>>> {
        let (names, has_bias) = (self.layout.names.experts, self.layout.features.mlp_bias);
        let (ExpertsConfig { count, size, .. }, hidden) = (sizes, self.config.hidden_size);
        let name = |name: &str| format!("{prefix}{name}");
        let has = |start: &str| {
            self.entries
                .range(name(start)..)
                .next()
                .is_some_and(|(found, _)| found.starts_with(&name(start)))
        };

        if has("0.") {
            let expert = |index| {
                let mut linear = |stem, shape| {
                    self.linear(&format!("{prefix}{index}.{stem}"), shape, has_bias, None)
                };
                Ok(Expert {
                    gate: linear(names.each.gate, [size, hidden])?,
                    up: linear(names.each.up, [size, hidden])?,
                    down: linear(names.each.down, [hidden, size])?,
                })
            };
            return (0..count).map(expert).collect();
        }
        let gates_and_ups: Vec<_> = if has(names.stacked_gate_up) {
            let fused = self.stacked(&name(names.stacked_gate_up), [count, 2 * size, hidden])?;
            fused.iter().map(|both| self.halves(both)).collect()
        } else {
            let gates = self.stacked(&name(names.stacked.gate), [count, size, hidden])?;
            let ups = self.stacked(&name(names.stacked.up), [count, size, hidden])?;
            gates.into_iter().zip(ups).map(Into::into).collect()
        };
        let downs = self.stacked(&name(names.stacked.down), [count, hidden, size])?;
        Ok(gates_and_ups
            .into_iter()
            .zip(downs)
            .map(|([gate, up], down)| Expert { gate, up, down })
            .collect())
    }

    /// Each expert's matrix, out of tensors that hold them all.
    fn stacked(
        &mut self,
        stem: &str,
        [count, rows, cols]: [usize; 3],
    ) -> Result<Vec<Linear<Tensor>>> {
        let [name, bias_name] =
            self.layout.names.experts.stacked_ends.map(|end| format!("{stem}{end}"));
        let is_fp4 = self.entries.contains_key(&format!("{stem}_blocks"));
        let is_transposed = self.layout.alternating_experts && !is_fp4;
        let all = match is_fp4 {
            true => self.fp4(stem, [count, rows, cols])?,
            false if is_transposed => self.tensor(&name, &[count, cols, rows])?,
            false => self.tensor(&name, &[count, rows, cols])?,
        };
        if all.encoding() == Encoding::I2_S {
            return Err(Error::unsupported(
                format!("the type I2_S for experts (`{name}`)"),
                "use TQ2_0",
            ));
        }
        let biases = self
            .layout
            .features
            .mlp_bias
            .then(|| finite_values(&self.tensor(&bias_name, &[count, rows])?))
            .transpose()?;
        self.parameters += all.len() + biases.as_ref().map_or(0, Vec::len);
        let expert = |index: usize| {
            let weight = all.part(index, count);
            Linear {
                weight: if is_transposed { weight.transposed() } else { weight },
                bias: biases.as_ref().map(|biases| biases[index * rows..][..rows].to_vec()),
            }
        };
        Ok((0..count).map(expert).collect())
    }

    /// The gate and up of a fused matrix.
    fn halves(&self, Linear { weight, bias }: &Linear<Tensor>) -> [Linear<Tensor>; 2] {
        let rows = weight.rows() / 2;
        [0, 1].map(|half| match self.layout.alternating_experts {
            true => Linear {
                weight: weight.clone().in_order(RowOrder::EverySecond { first: half }),
                bias: bias.as_ref().map(|bias| bias[half..].iter().copied().step_by(2).collect()),
            },
            false => Linear {
                weight: weight.part(half, 2),
                bias: bias.as_ref().map(|bias| bias[half * rows..][..rows].to_vec()),
            },
        })
    }

    /// MXFP4 as safetensors hold it: bytes of codes, and bytes of exponents.
    fn fp4(&mut self, stem: &str, [count, rows, cols]: [usize; 3]) -> Result<Tensor> {
        let mut bytes = |end: &str, inner: &[usize]| {
            let (name, expected) =
                (format!("{stem}_{end}"), [&[count, rows, cols / BLOCK], inner].concat());
            let entry = self.take(&name)?;
            if entry.shape != expected || !cols.is_multiple_of(BLOCK) {
                return Err(Error::Shape { name, found: entry.shape, expected });
            }
            match entry.encoding == Err("U8".into())
                && entry.bytes.len() == expected.iter().product::<usize>()
            {
                true => Ok(entry.bytes),
                false => {
                    Err(Error::Damaged(format!("tensor `{name}` is not U8 of shape {expected:?}")))
                }
            }
        };
        let (codes, exponents) = (bytes("blocks", &[BLOCK / 2])?, bytes("scales", &[])?);
        Ok(Tensor::new(&format!("{stem}_blocks"), codes, Encoding::Fp4Pairs, count * rows, cols)
            .with_exponents(exponents))
    }
}
