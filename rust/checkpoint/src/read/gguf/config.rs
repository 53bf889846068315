//! The config of a GGUF file, from its keys.

use serde_json::Value;

use super::{end_tokens, fused};
use crate::model::family::{Family, Sizes};
use crate::model::layout::{Features, Layout, Projections};
use crate::model::names::Names;
use crate::model::rope;
use crate::read::checks::{checked, finite_values};
use crate::read::config::{activation, all_but_every, share_caches};
use crate::read::fields::{
    COUNT, FLAG, Fields, HEAD_DIM, LAYERS, NUMBER, POSITIONS, POSITIVE, SIZE, TEXT, TOKENS,
};
use crate::read::source::Entries;
use crate::tensor::encoding::Encoding;
use crate::{Config, Error, LayerConfig, Metadata, Result, TokenRounding};

/// GGUF also holds things other than models. This says what such a file is.
fn refuse_other_content(metadata: &Metadata, entries: &Entries) -> Result<()> {
    let says = |key: &str, text: &str| metadata.get(key).is_some_and(|value| value == text);
    let content = if says("general.type", "adapter") {
        "a LoRA adapter; merge it into its base model, and load the result"
    } else if says("general.type", "imatrix") {
        "an importance matrix, which serves quantisation; name the model's own file"
    } else if says("general.architecture", "clip") {
        "the image or sound encoder (mmproj) of a model; name the model's own file"
    } else if entries.is_empty() && metadata.contains_key("tokenizer.ggml.tokens") {
        "a vocabulary without weights; name the model's own file"
    } else {
        return Ok(());
    };
    Err(Error::NotAModel(format!("the file is {content}")))
}

/// Takes the RoPE divisors out of `entries`, since they end up in the config.
pub fn read(metadata: &Metadata, entries: &mut Entries) -> Result<(Config, Layout)> {
    refuse_other_content(metadata, entries)?;
    let architecture = Fields::new(metadata, "").required("general.architecture", TEXT)?;
    let family = Family::of_architecture(&architecture)?;
    let prefix = format!("{architecture}.");
    let fields = Fields::new(metadata, &prefix);
    fields.refuse(&[
        ("expert_count", "a mixture of experts"),
        ("attn_logit_softcapping", "a soft cap on attention scores"),
        ("attention.max_alibi_bias", "ALiBi"),
        ("attention.clamp_kqv", "clamping of queries, keys and values"),
    ])?;
    if !fields.or("attention.causal", FLAG, true)? {
        return Err(Error::unsupported(
            "bidirectional attention",
            "choose a model that generates text",
        ));
    }
    let table_name = format!("{}.weight", Names::GGUF.embedding);
    let table = entries.get(&table_name).ok_or(Error::MissingTensor(table_name))?;
    let mut ropes = Vec::new();
    let mut config = family.config(Sizes {
        vocab_size: SIZE.read("the number of embeddings", &table.shape.first().copied().into())?,
        hidden_size: fields.required("embedding_length", SIZE)?,
        layers: layers(fields, family, entries, &mut ropes)?,
        ropes,
        context: fields.required("context_length", POSITIONS)?,
    });
    fused::split(entries, &config.layers, config.hidden_size)?;
    config.activation = family.gguf.activation;
    (family.gguf.infer)(&architecture, &mut config);
    apply_keys(fields, family, &mut config)?;

    // I2_S is bitnet.cpp's type, so a Llama stored in it is a BitNet model, as Falcon-E is.
    let is_bitnet =
        family.features.sub_norms || entries.values().any(|e| e.encoding == Ok(Encoding::I2_S));
    config.token_rounding = is_bitnet.then_some(TokenRounding::BITNET);
    let tokenizer = Fields::new(metadata, "tokenizer.ggml.");
    config.bos_token = tokenizer.or("bos_token_id", TOKENS, vec![])?.first().copied();
    config.stop_tokens = end_tokens::read(tokenizer)?;

    let names = Names::GGUF;
    let has_bias = |name: &str| entries.contains_key(&format!("{}.0.{name}.bias", names.layers));
    let layout = Layout {
        names,
        prefix: "",
        features: Features {
            qkv_bias: family.features.qkv_bias || has_bias(names.query),
            output_bias: has_bias(names.output),
            mlp_bias: has_bias(names.down),
            ..family.features
        },
        projections: Projections::Plain,
        tied: !entries.contains_key(&format!("{}.weight", names.head)),
        norm_offset: 0.0,
        interleaved: family.gguf.interleaved,
    };
    Ok((config, layout))
}

/// Replaces the family's defaults by what the file says.
fn apply_keys(fields: Fields, family: &Family, config: &mut Config) -> Result<()> {
    config.norm_eps = fields.required("attention.layer_norm_rms_epsilon", NUMBER)?;
    if let Some(name) = fields.optional("hidden_activation", TEXT)? {
        config.activation = activation(&name)?;
    }
    config.attention_scale = nonzero(fields, "attention.scale")?.unwrap_or(config.attention_scale);
    if family.multipliers {
        config.embedding_scale = nonzero(fields, "embedding_scale")?.unwrap_or(1.0);
        config.residual_scale = nonzero(fields, "residual_scale")?.unwrap_or(1.0);
        // The key holds a divisor.
        config.logit_scale = nonzero(fields, "logit_scale")?.unwrap_or(1.0).recip();
    }
    config.logit_softcap = nonzero(fields, "final_logit_softcapping")?;
    config.per_layer_input_size =
        fields.optional("embedding_length_per_layer_input", COUNT)?.filter(|&size| size > 0);
    let key = "attention.shared_kv_layers";
    share_caches(config, &fields.name(key), fields.or(key, COUNT, 0)?)
}

/// GGUF writes "none" as zero.
fn nonzero(fields: Fields, key: &str) -> Result<Option<f32>> {
    Ok(fields.optional(key, NUMBER)?.filter(|&value| value > 0.0))
}

fn layers(
    fields: Fields,
    family: &Family,
    entries: &mut Entries,
    ropes: &mut Vec<Vec<f32>>,
) -> Result<Vec<LayerConfig>> {
    let count = fields.required("block_count", LAYERS)?;
    let sizes = |key: &str| {
        fields.per_layer(key, SIZE, count)?.ok_or_else(|| Error::MissingKey(fields.name(key)))
    };
    let (heads, mlp_sizes) = (sizes("attention.head_count")?, sizes("feed_forward_length")?);
    let kv_heads =
        fields.per_layer("attention.head_count_kv", SIZE, count)?.unwrap_or(heads.clone());
    let global_dim = match fields.optional("attention.key_length", HEAD_DIM)? {
        Some(size) => size,
        None => {
            let size = fields.required("embedding_length", SIZE)? / heads[0];
            HEAD_DIM.read("embedding_length / head_count", &size.into())?
        }
    };
    let local_dim = fields.or("attention.key_length_swa", HEAD_DIM, global_dim)?;
    for (key, head_dim) in
        [("rope.dimension_count", global_dim), ("rope.dimension_count_swa", local_dim)]
    {
        if fields.or(key, COUNT, head_dim)? != head_dim {
            let what = format!("a `{}` other than the head size", fields.name(key));
            return Err(Error::unsupported(what, "RoPE must turn whole heads"));
        }
    }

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
    let global_rope = global_frequencies(fields, family, entries, global_dim)?;
    let local_rope = match family.windows.period() {
        None if local_dim == global_dim => global_rope.clone(),
        _ => rope::plain(fields.or("rope.freq_base_swa", POSITIVE, 1e4)?, local_dim),
    };
    let has_rope = match (family.gguf.rope_switch, family.no_rope_period) {
        (Some(key), _) if !fields.or(key, FLAG, true)? => vec![false; count],
        (_, Some(period)) => all_but_every(period, count),
        _ => vec![true; count],
    };
    let layer = |index: usize| {
        let frequencies = if local[index] { &local_rope } else { &global_rope };
        LayerConfig {
            heads: heads[index],
            kv_heads: kv_heads[index],
            head_dim: 2 * frequencies.len(),
            mlp_size: mlp_sizes[index],
            window: window.filter(|_| local[index]),
            rope: has_rope[index].then(|| rope::intern(ropes, frequencies.clone())),
            kv_source: None,
        }
    };
    Ok((0..count).map(layer).collect())
}

fn global_frequencies(
    fields: Fields,
    family: &Family,
    entries: &mut Entries,
    head_dim: usize,
) -> Result<Vec<f32>> {
    if fields.or("rope.scaling.attn_factor", NUMBER, 1.0)? != 1.0 {
        fields.refuse(&[("rope.scaling.attn_factor", "a factor on RoPE's magnitude")])?;
    }
    let mut frequencies =
        rope::plain(fields.or("rope.freq_base", POSITIVE, family.gguf.rope_theta)?, head_dim);
    match fields.or("rope.scaling.type", TEXT, "linear".into())?.as_str() {
        "none" => {}
        "linear" => {
            let factor =
                nonzero(fields, "rope.scaling.factor")?.or(nonzero(fields, "rope.scale_linear")?);
            rope::linear_scaling(&mut frequencies, factor.unwrap_or(1.0));
        }
        kind => {
            let way_out = "the supported ones are none and linear";
            return Err(Error::unsupported(format!("the RoPE type `{kind}`"), way_out));
        }
    }
    if let Some((name, entry)) = entries.remove_entry("rope_freqs.weight") {
        let divisors = finite_values(&checked(&name, entry, &[head_dim / 2])?)?;
        for (frequency, divisor) in frequencies.iter_mut().zip(divisors) {
            *frequency /= divisor;
        }
    }
    Ok(frequencies)
}
