//! What a `config.json` says of each layer.

use super::rope;
use crate::model::family::{Family, Windows};
use crate::model::rope::{Rope, intern};
use crate::read::config::all_but_every;
use crate::read::fields::{
    COUNT, EXPERTS, FLAG, Fields, HEAD_DIM, LAYERS, POSITIONS, POSITIVE, SIZE, STATE_DIM, TAPS,
    TEXT,
};
use crate::{DeltaNetConfig, Error, ExpertsConfig, LayerConfig, MixerKind, Result};

pub fn read(fields: Fields, family: &Family, ropes: &mut Vec<Rope>) -> Result<Vec<LayerConfig>> {
    let count = fields.required("num_hidden_layers", LAYERS)?;
    let heads = fields.required("num_attention_heads", SIZE)?;
    let kv_heads = fields.or("num_key_value_heads", SIZE, heads)?;
    let (experts, dense_layers) =
        (experts(fields, family)?, fields.or("num_dense_layers", COUNT, 0)?);
    let keys_as_values = fields.or("attention_k_eq_v", FLAG, false)?;
    let head_dim = match fields.optional("head_dim", HEAD_DIM)? {
        Some(size) => size,
        None => {
            let size = fields.required("hidden_size", SIZE)? / heads;
            HEAD_DIM.read("hidden_size / num_attention_heads", &size.into())?
        }
    };
    let has_windows = match family.windows {
        Windows::Never => false,
        Windows::Upper => fields.or("use_sliding_window", FLAG, false)?,
        Windows::Always | Windows::WithoutRope | Windows::AllButEvery(_) => true,
    };
    let window = if has_windows { fields.optional("sliding_window", POSITIONS)? } else { None };
    let overrides = fields.object("per_layer_config")?;
    let first_wide = match fields.or("use_double_wide_mlp", FLAG, false)? {
        true => count.saturating_sub(fields.or("num_kv_shared_layers", COUNT, 0)?),
        false => count,
    };

    let has_rope = rope_layers(fields, family, count)?;
    let global_rope = family.global_rope || !fields.or("nope_on_global_attention", FLAG, true)?;

    let layer = |(index, kind): (usize, LayerType)| {
        let (local, experts) =
            (kind == LayerType::Local, experts.filter(|_| index >= dense_layers));
        let mlp_size = match experts {
            Some(_) if !family.features.separate_experts => {
                fields.or("shared_expert_intermediate_size", SIZE, 0)?
            }
            _ => mlp_size(fields, family)?,
        };
        let mixer = match kind {
            LayerType::Global | LayerType::Local => MixerKind::Attention,
            LayerType::Recurrent => MixerKind::DeltaNet(delta_net(fields)?),
            LayerType::Convolution => {
                MixerKind::Convolution { taps: fields.required("conv_L_cache", TAPS)? }
            }
        };
        let mut layer = LayerConfig {
            mixer,
            heads,
            kv_heads,
            head_dim,
            window: mixer.window(window.filter(|_| local)),
            rope: None,
            keys_as_values: keys_as_values && !local,
            kv_source: None,
            mlp_size: if index >= first_wide { 2 * mlp_size } else { mlp_size },
            experts,
        };
        match overrides {
            Some(overrides) => apply_overrides(overrides, index, &mut layer)?,
            None if !local => {
                layer.head_dim = fields.or("global_head_dim", HEAD_DIM, head_dim)?;
                if keys_as_values {
                    layer.kv_heads = fields.or("num_global_key_value_heads", SIZE, kv_heads)?;
                }
            }
            None => {}
        }
        if has_rope[index] && mixer == MixerKind::Attention && (local || global_rope) {
            layer.rope = Some(intern(ropes, rope::read(fields, family, local, layer.head_dim)?));
        }
        Ok(layer)
    };
    layer_types(fields, family, &has_rope)?.into_iter().enumerate().map(layer).collect()
}

fn mlp_size(fields: Fields, family: &Family) -> Result<usize> {
    let stated = fields.required("intermediate_size", SIZE)?;
    if !(family.hf.adjusts_mlp && fields.or("block_auto_adjust_ff_dim", FLAG, true)?) {
        return Ok(stated);
    }
    let mut size = 2 * stated / 3;
    if let Some(factor) = fields.optional("block_ffn_dim_multiplier", POSITIVE)? {
        let scaled = (factor * size as f32) as u32 as usize;
        size = scaled.next_multiple_of(fields.or("block_multiple_of", SIZE, 256)?);
    }
    SIZE.read("the adjusted `intermediate_size`", &size.into())
}

fn experts(fields: Fields, family: &Family) -> Result<Option<ExpertsConfig>> {
    let Some(scores) = family.experts else {
        let what = "a mixture of experts in this family";
        return fields.refuse(&[("enable_moe_block", what), ("num_experts", what)]).map(|()| None);
    };
    if !fields.or("enable_moe_block", FLAG, true)? {
        return Ok(None);
    }
    if fields.or("decoder_sparse_step", SIZE, 1)? != 1 {
        fields.refuse(&[("decoder_sparse_step", "experts in only every so many layers")])?;
    }
    Ok(Some(ExpertsConfig {
        count: fields.required("num_experts", EXPERTS)?,
        used: fields.required("num_experts_per_tok", EXPERTS)?,
        size: match fields.optional("moe_intermediate_size", SIZE)? {
            Some(size) => size,
            None => fields.required("intermediate_size", SIZE)?,
        },
        scores,
        normalized: fields.or("norm_topk_prob", FLAG, true)?,
        scale: fields.or("routed_scaling_factor", POSITIVE, 1.0)?,
    }))
}

fn delta_net(fields: Fields) -> Result<DeltaNetConfig> {
    let gate = fields.or("output_gate_type", TEXT, "silu".into())?;
    if !["silu", "swish"].contains(&&*gate) {
        let what = format!("the `output_gate_type` \"{gate}\"");
        return Err(Error::unsupported(what, "the supported one is swish"));
    }
    Ok(DeltaNetConfig {
        key_heads: fields.required("linear_num_key_heads", STATE_DIM)?,
        value_heads: fields.required("linear_num_value_heads", STATE_DIM)?,
        key_dim: fields.required("linear_key_head_dim", STATE_DIM)?,
        value_dim: fields.required("linear_value_head_dim", STATE_DIM)?,
        taps: fields.required("linear_conv_kernel_dim", TAPS)?,
    })
}

/// For each layer, whether it rotates its queries and keys.
fn rope_layers(fields: Fields, family: &Family, count: usize) -> Result<Vec<bool>> {
    let Some(period) = family.no_rope_period else {
        return Ok(vec![true; count]);
    };
    // Despite its name, the list has a 1 for each layer that has RoPE.
    Ok(match fields.per_layer("no_rope_layers", COUNT, count)? {
        Some(list) => list.into_iter().map(|flag| flag != 0).collect(),
        None => all_but_every(fields.or("no_rope_layer_interval", SIZE, period)?, count),
    })
}

#[derive(Clone, Copy, PartialEq)]
enum LayerType {
    Global,
    /// Of the kind that takes a window.
    Local,
    Recurrent,
    Convolution,
}

fn layer_types(fields: Fields, family: &Family, has_rope: &[bool]) -> Result<Vec<LayerType>> {
    use LayerType::*;
    let (count, is_recurrent) = (has_rope.len(), family.attention_period.is_some());
    let known = [
        ("full_attention", Some(Global)),
        ("sliding_attention", (!is_recurrent).then_some(Local)),
        ("linear_attention", is_recurrent.then_some(Recurrent)),
        ("conv", family.convolutions.then_some(Convolution)),
    ];
    let known = known.into_iter().filter_map(|(name, kind)| Some((name, kind?)));
    let named = |name: String| {
        known.clone().find(|(known, _)| *known == name).map(|(_, kind)| kind).ok_or_else(|| {
            let names = Vec::from_iter(known.clone().map(|(name, _)| name)).join(" and ");
            Error::unsupported(
                format!("the layer type `{name}`"),
                format!("the supported ones are {names}"),
            )
        })
    };
    let mark = |other: LayerType, flags: Vec<bool>| -> Vec<_> {
        flags.into_iter().map(|is_other| if is_other { other } else { Global }).collect()
    };
    let mut types = match (fields.per_layer("layer_types", TEXT, count)?, family.attention_period) {
        (Some(names), _) => names.into_iter().map(named).collect::<Result<_>>()?,
        (None, Some(period)) => {
            let period = fields.or("full_attention_interval", SIZE, period)?;
            mark(Recurrent, all_but_every(period, count))
        }
        (None, None) if family.convolutions => {
            let key = "full_attn_idxs";
            fields.value(key).ok_or_else(|| Error::MissingKey("layer_types".into()))?;
            let attending = fields.list(key, COUNT)?;
            mark(Convolution, (0..count).map(|index| !attending.contains(&index)).collect())
        }
        (None, None) => mark(Local, local_layers(fields, family, has_rope)?),
    };
    if family.hf.ends_global {
        types[count - 1] = Global;
    }
    Ok(types)
}

/// For each layer of a config that does not list them, whether it takes a window.
fn local_layers(fields: Fields, family: &Family, has_rope: &[bool]) -> Result<Vec<bool>> {
    let count = has_rope.len();
    Ok(match family.windows {
        Windows::Never => vec![false; count],
        Windows::Always => vec![true; count],
        Windows::Upper => {
            let first = fields.required("max_window_layers", COUNT)?;
            (0..count).map(|index| index >= first).collect()
        }
        Windows::WithoutRope => {
            let is_on = fields.or("use_sliding_window", FLAG, false)?;
            has_rope.iter().map(|has_rope| is_on && !has_rope).collect()
        }
        Windows::AllButEvery(period) => {
            all_but_every(fields.or("sliding_window_pattern", SIZE, period)?, count)
        }
    })
}

/// `per_layer_config` is keyed by layer numbers, which may have leading zeros.
fn apply_overrides(overrides: Fields, index: usize, layer: &mut LayerConfig) -> Result<()> {
    let Some(key) = overrides.keys().find(|key| key.parse() == Ok(index)) else {
        return Ok(());
    };
    let Some(fields) = overrides.object(key)? else {
        return Ok(());
    };
    for key in fields.keys() {
        match key.as_str() {
            "head_dim" => layer.head_dim = fields.required(key, HEAD_DIM)?,
            "num_key_value_heads" => layer.kv_heads = fields.required(key, SIZE)?,
            "intermediate_size" => layer.mlp_size = fields.required(key, SIZE)?,
            _ => {
                let way_out = "a layer can set head_dim, num_key_value_heads and intermediate_size";
                return Err(Error::unsupported(format!("`{key}` in `per_layer_config`"), way_out));
            }
        }
    }
    Ok(())
}
