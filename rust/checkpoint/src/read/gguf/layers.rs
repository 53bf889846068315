//! What a GGUF file's keys say of each layer.

use std::ops::Range;

use serde_json::Value;

use super::rope;
use crate::model::family::Family;
use crate::model::rope::{Rope, intern};
use crate::read::config::all_but_every;
use crate::read::fields::{
    COUNT, EXPERTS, FLAG, Fields, HEAD_DIM, LAYERS, SIZE, STATE_DIM, TAPS, bad_key,
};
use crate::read::multi_token;
use crate::read::source::{Entries, matrix_entry};
use crate::{DeltaNetConfig, Error, ExpertsConfig, LayerConfig, MixerKind, Result};

/// The last `further_layers` blocks predict further tokens, and are not among the result.
pub fn read(
    fields: Fields,
    family: &Family,
    further_layers: usize,
    entries: &mut Entries,
    ropes: &mut Vec<Rope>,
) -> Result<Vec<LayerConfig>> {
    let count = fields.required("block_count", LAYERS)?;
    let sizes = |key: &str| {
        fields.per_layer(key, SIZE, count)?.ok_or_else(|| Error::MissingKey(fields.name(key)))
    };
    let heads = sizes("attention.head_count")?;
    // None at all marks a convolution.
    let kv_kind = if family.convolutions { COUNT } else { SIZE };
    let kv_heads =
        fields.per_layer("attention.head_count_kv", kv_kind, count)?.unwrap_or(heads.clone());
    let dense_layers = fields.or("leading_dense_block_count", COUNT, 0)?;
    let global_dim = match fields.optional("attention.key_length", HEAD_DIM)? {
        Some(size) => size,
        None => {
            let size = fields.required("embedding_length", SIZE)? / heads[0];
            HEAD_DIM.read("embedding_length / head_count", &size.into())?
        }
    };
    let local_dim = fields.or("attention.key_length_swa", HEAD_DIM, global_dim)?;

    let window = fields.optional("attention.sliding_window", COUNT)?.filter(|&window| window > 0);
    let pattern = "attention.sliding_window_pattern";
    let local = match fields.value(pattern) {
        _ if window.is_none() => vec![false; count],
        Some(Value::Array(_)) => fields.per_layer(pattern, FLAG, count)?.unwrap_or_default(),
        _ => match fields.optional(pattern, COUNT)?.or(family.windows.period()) {
            Some(period) => all_but_every(period, count),
            None => vec![true; count],
        },
    };
    let global_rope = rope::global(fields, family, entries, global_dim)?;
    let local_rope = match family.local_rope || local_dim != global_dim {
        true => rope::local(fields, family, local_dim)?,
        false => global_rope.clone(),
    };
    let recurrent = match family.attention_period {
        Some(period) => match fields.per_layer("attention.recurrent_layers", FLAG, count)? {
            Some(list) => list,
            None => all_but_every(fields.or("full_attention_interval", SIZE, period)?, count),
        },
        None => vec![false; count],
    };
    let has_rope = match (family.gguf.rope_switch, family.no_rope_period) {
        (Some(key), _) if !fields.or(key, FLAG, true)? => vec![false; count],
        (_, Some(period)) => all_but_every(period, count),
        _ => vec![true; count],
    };
    let kept = count.saturating_sub(further_layers);
    if kept == 0 {
        let key = fields.name("nextn_predict_layers");
        return Err(bad_key(&key, further_layers, "less than `block_count`"));
    }
    set_further_layers_apart(entries, kept..count);
    let layer = |index: usize| {
        let (rope, head_dim) =
            if local[index] { (&local_rope, local_dim) } else { (&global_rope, global_dim) };
        let mixer = match kv_heads[index] {
            0 => MixerKind::Convolution { taps: fields.required("shortconv.l_cache", TAPS)? },
            _ if recurrent[index] => MixerKind::DeltaNet(delta_net(fields)?),
            _ => MixerKind::Attention,
        };
        let is_rotated = has_rope[index]
            && mixer == MixerKind::Attention
            && (local[index] || family.global_rope);
        let experts = experts(fields, family, index, count)?.filter(|_| index >= dense_layers);
        let has = |stem| matrix_entry(entries, &format!("blk.{index}.{stem}")).is_some();
        Ok(LayerConfig {
            mixer,
            heads: heads[index],
            kv_heads: kv_heads[index].max(1),
            head_dim,
            window: mixer.window(window.filter(|_| local[index])),
            rope: is_rotated.then(|| intern(ropes, rope.clone())),
            // No key tells.
            keys_as_values: family.normed_attention && has("attn_k") && !has("attn_v"),
            kv_source: None,
            mlp_size: match experts {
                Some(_) if !family.features.separate_experts => {
                    fields.or("expert_shared_feed_forward_length", COUNT, 0)?
                }
                _ => sizes("feed_forward_length")?[index],
            },
            experts,
        })
    };
    (0..kept).map(layer).collect()
}

/// For the `index`th of `layers` layers.
fn experts(
    fields: Fields,
    family: &Family,
    index: usize,
    layers: usize,
) -> Result<Option<ExpertsConfig>> {
    let Some(scores) = family.experts else {
        return fields
            .refuse(&[("expert_count", "a mixture of experts in this family")])
            .map(|()| None);
    };
    if fields.or("expert_count", COUNT, 0)? == 0 {
        return Ok(None);
    }
    let own = |key: &str, kind| match fields.per_layer(key, kind, layers)? {
        Some(list) => Ok(list[index]),
        None => Err(Error::MissingKey(fields.name(key))),
    };
    Ok(Some(ExpertsConfig {
        count: fields.required("expert_count", EXPERTS)?,
        used: own("expert_used_count", EXPERTS)?,
        size: own("expert_feed_forward_length", SIZE)?,
        scores,
        normalized: true,
        scale: fields.nonzero("expert_weights_scale")?.unwrap_or(1.0),
    }))
}

fn delta_net(fields: Fields) -> Result<DeltaNetConfig> {
    let size = |key: &str| fields.required(key, STATE_DIM);
    Ok(DeltaNetConfig {
        key_heads: size("ssm.group_count")?,
        value_heads: size("ssm.time_step_rank")?,
        key_dim: size("ssm.state_size")?,
        value_dim: STATE_DIM.read(
            "ssm.inner_size / ssm.time_step_rank",
            &(fields.required("ssm.inner_size", SIZE)? / size("ssm.time_step_rank")?).into(),
        )?,
        taps: fields.required("ssm.conv_kernel", TAPS)?,
    })
}

/// Names the first of `blocks` as a multi-token head, and drops any others.
fn set_further_layers_apart(entries: &mut Entries, blocks: Range<usize>) {
    let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
    let is_further = |name: &String, _: &mut _| block(name).is_some_and(|it| blocks.contains(&it));
    let first = format!("blk.{}.", blocks.start);
    for (name, entry) in Vec::from_iter(entries.extract_if(.., is_further)) {
        let name = match name.strip_prefix(&first) {
            Some("nextn.shared_head_norm.weight") => "output_norm.weight".into(),
            Some(part) => format!("blk.0.{part}"),
            None => continue,
        };
        entries.insert(format!("{}{name}", multi_token::PREFIX), entry);
    }
}
