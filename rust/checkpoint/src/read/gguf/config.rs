//! The config of a GGUF file, from its keys.

use serde_json::Value;

use super::{end_tokens, fused, rope, rotation};
use crate::model::family::{Family, Sizes};
use crate::model::layout::{DeltaNetLayout, Features, Layout, Projections};
use crate::model::names::Names;
use crate::model::rope::{Rope, intern};
use crate::read::config::{activation, all_but_every, share_caches};
use crate::read::fields::{
    COUNT, FLAG, Fields, HEAD_DIM, LAYERS, NUMBER, POSITIONS, SIZE, STATE_DIM, TAPS, TEXT, TOKENS,
};
use crate::read::source::Entries;
use crate::tensor::encoding::Encoding;
use crate::{
    Config, DeltaNetConfig, Error, HeadOrder, LayerConfig, Metadata, Result, TokenRounding,
};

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
    let rotated_order = rotation::apply(metadata, family, entries)?;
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
    fused::split(entries, &config)?;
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

    let names = family.gguf.names;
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
        delta_net: DeltaNetLayout { log_rates: false, order: HeadOrder::Tiled, rotated_order },
    };
    Ok((config, layout))
}

/// Replaces the family's defaults by what the file says.
fn apply_keys(fields: Fields, family: &Family, config: &mut Config) -> Result<()> {
    config.norm_eps = fields.required("attention.layer_norm_rms_epsilon", NUMBER)?;
    if let Some(name) = fields.optional("hidden_activation", TEXT)? {
        config.activation = activation(&name)?;
    }
    config.attention_scale = fields.nonzero("attention.scale")?.unwrap_or(config.attention_scale);
    if family.multipliers {
        config.embedding_scale = fields.nonzero("embedding_scale")?.unwrap_or(1.0);
        config.residual_scale = fields.nonzero("residual_scale")?.unwrap_or(1.0);
        // The key holds a divisor.
        config.logit_scale = fields.nonzero("logit_scale")?.unwrap_or(1.0).recip();
    }
    config.logit_softcap = fields.nonzero("final_logit_softcapping")?;
    config.per_layer_input_size =
        fields.optional("embedding_length_per_layer_input", COUNT)?.filter(|&size| size > 0);
    let key = "attention.shared_kv_layers";
    share_caches(config, &fields.name(key), fields.or(key, COUNT, 0)?)
}

fn layers(
    fields: Fields,
    family: &Family,
    entries: &mut Entries,
    ropes: &mut Vec<Rope>,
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
    let local_rope = match family.windows.period() {
        None if local_dim == global_dim => global_rope.clone(),
        _ => rope::local(fields, family, local_dim)?,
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
    let layer = |index: usize| {
        let (rope, head_dim) =
            if local[index] { (&local_rope, local_dim) } else { (&global_rope, global_dim) };
        Ok(LayerConfig {
            heads: heads[index],
            kv_heads: kv_heads[index],
            head_dim,
            mlp_size: mlp_sizes[index],
            window: window.filter(|_| local[index]),
            rope: (has_rope[index] && !recurrent[index]).then(|| intern(ropes, rope.clone())),
            kv_source: None,
            delta_net: recurrent[index].then(|| delta_net(fields)).transpose()?,
        })
    };
    (0..drop_draft_layers(fields, entries, count)?).map(layer).collect()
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

/// Takes out the last of `count` blocks if they only predict further tokens. Returns how many stay.
fn drop_draft_layers(fields: Fields, entries: &mut Entries, count: usize) -> Result<usize> {
    let kept = count.saturating_sub(fields.or("nextn_predict_layers", COUNT, 0)?);
    let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
    entries.retain(|name, _| block(name).is_none_or(|index| !(kept..count).contains(&index)));
    if kept < count && !entries.keys().any(|name| block(name).is_some_and(|index| index < kept)) {
        let reason = "the file is a multi-token head without its model; name the model's own file";
        return Err(Error::NotAModel(reason.into()));
    }
    Ok(kept)
}
