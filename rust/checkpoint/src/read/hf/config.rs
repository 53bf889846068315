//! `config.json`, as models publish it and as `transformers` 5 saves it.

use super::{rope, tensors};
use crate::model::family::{Family, Sizes, Windows};
use crate::model::layout::{DeltaNetLayout, Features, Layout, Projections};
use crate::model::names::Names;
use crate::model::rope::{Rope, intern};
use crate::read::config::{activation, all_but_every, share_caches};
use crate::read::fields::{
    COUNT, FLAG, Fields, HEAD_DIM, LAYERS, NUMBER, POSITIONS, POSITIVE, SIZE, STATE_DIM, TAPS,
    TEXT, TOKENS,
};
use crate::read::source::Entries;
use crate::{Config, DeltaNetConfig, Error, LayerConfig, Metadata, Result, TokenRounding};

const UNSUPPORTED: [(&str, &str); 5] = [
    ("enable_moe_block", "a mixture of experts"),
    ("num_experts", "a mixture of experts"),
    ("num_local_experts", "a mixture of experts"),
    ("attention_k_eq_v", "using keys as values"),
    ("attn_logit_softcapping", "a soft cap on attention scores"),
];

pub fn read(json: &Metadata, entries: &Entries) -> Result<(Config, Layout)> {
    let outer = Fields::new(json, "");
    let has_tensor = |text: &str| entries.keys().any(|name| name.contains(text));
    let family = Family::of_model_type(&outer.required("model_type", TEXT)?, has_tensor)?;
    let text = json.get("text_config").and_then(|text| text.as_object()).unwrap_or(json);
    let mut merged = built_in(family.hf.defaults);
    merged.extend(text.clone());
    let fields = Fields::new(&merged, "");
    fields.refuse(&UNSUPPORTED)?;
    // "vision" concerns image tokens alone.
    if fields.value("use_bidirectional_attention").is_some_and(|value| value != "vision") {
        fields.refuse(&[("use_bidirectional_attention", "bidirectional attention")])?;
    }

    let projections = projections(outer, family, entries)?;
    let mut config = config(fields, family)?;
    config.stop_tokens.extend(outer.or("eos_token_id", TOKENS, vec![])?);
    config.token_rounding = match projections {
        Projections::Plain => None,
        Projections::Citric => Some(TokenRounding::CITRIC),
        Projections::Masters | Projections::Packed { .. } => Some(TokenRounding::BITNET),
    };

    let attention_bias = fields.or("attention_bias", FLAG, false)?;
    let (prefix, head) = tensors::prefix_and_head(entries);
    let layout = Layout {
        names: Names { head, ..family.hf.names },
        prefix,
        features: Features {
            qkv_bias: family.features.qkv_bias || attention_bias,
            output_bias: attention_bias && !family.features.qkv_bias,
            mlp_bias: fields.or("mlp_bias", FLAG, false)?,
            ..family.features
        },
        projections,
        tied: outer.or(
            "tie_word_embeddings",
            FLAG,
            fields.or("tie_word_embeddings", FLAG, false)?,
        )?,
        norm_offset: family.hf.norm_offset,
        interleaved: false,
        delta_net: DeltaNetLayout::HF,
    };
    Ok((config, layout))
}

pub fn built_in(json: &str) -> Metadata {
    serde_json::from_str(json).expect("built-in configs are JSON objects")
}

fn config(fields: Fields, family: &Family) -> Result<Config> {
    let mut ropes = Vec::new();
    let mut config = family.config(Sizes {
        layers: layers(fields, family, &mut ropes)?,
        ropes,
        hidden_size: fields.required("hidden_size", SIZE)?,
        vocab_size: fields.required("vocab_size", SIZE)?,
        context: fields.required("max_position_embeddings", POSITIONS)?,
    });
    config.norm_eps = fields.or("rms_norm_eps", NUMBER, config.norm_eps)?;
    config.activation = activation(&match fields.optional("hidden_activation", TEXT)? {
        Some(name) => name,
        None => fields.or("hidden_act", TEXT, "silu".into())?,
    })?;
    let score_width = fields.optional("query_pre_attn_scalar", POSITIVE)?;
    if let Some(width) = score_width.filter(|_| !family.normed_attention) {
        config.attention_scale = width.sqrt().recip();
    }
    if family.multipliers {
        config.embedding_scale = fields.or("embedding_multiplier", POSITIVE, 1.0)?;
        config.attention_scale = fields.or("attention_multiplier", POSITIVE, 1.0)?;
        config.residual_scale = fields.or("residual_multiplier", POSITIVE, 1.0)?;
        config.logit_scale = fields.or("logits_scaling", POSITIVE, 1.0)?.recip();
    }
    config.logit_softcap = fields.optional("final_logit_softcapping", POSITIVE)?;
    config.per_layer_input_size =
        fields.optional("hidden_size_per_layer_input", COUNT)?.filter(|&size| size > 0);
    config.bos_token = fields.or("bos_token_id", TOKENS, vec![])?.first().copied();
    config.stop_tokens = fields.or("eos_token_id", TOKENS, vec![])?;
    let key = "num_kv_shared_layers";
    share_caches(&mut config, key, fields.or(key, COUNT, 0)?)?;
    Ok(config)
}

fn projections(fields: Fields, family: &Family, entries: &Entries) -> Result<Projections> {
    if tensors::is_citric(entries) {
        return Ok(Projections::Citric);
    }
    let way_out = "use the model's float weights, or a GGUF file";
    if fields.value("quantization").is_some_and(|mlx| mlx.get("bits").is_some()) {
        return Err(Error::unsupported("a model that MLX has quantised", way_out));
    }
    let Some(quantization) = fields.object("quantization_config")? else {
        return Ok(if family.hf.master_weights {
            Projections::Masters
        } else {
            Projections::Plain
        });
    };
    let Some(method) = quantization.optional("quant_method", TEXT)? else {
        let what = "quantisation with no `quant_method`, as MLX and early bitsandbytes write it,";
        return Err(Error::unsupported(what, way_out));
    };
    if method != "bitnet" {
        return Err(Error::unsupported(format!("the quantisation method `{method}`"), way_out));
    }
    quantization.refuse(&[("use_rms_norm", "a norm inside each projection")])?;
    let class = quantization.or("linear_class", TEXT, "bitlinear".into())?;
    let mode = quantization.or("quantization_mode", TEXT, "offline".into())?;
    match (class.as_str(), mode.as_str()) {
        ("autobitlinear", "online") => Ok(Projections::Masters),
        ("autobitlinear", "offline") => Ok(Projections::Packed { divide: false }),
        ("bitlinear", "offline") => Ok(Projections::Packed { divide: true }),
        _ => Err(Error::unsupported(
            format!("BitNet's `linear_class` \"{class}\" in `quantization_mode` \"{mode}\""),
            "use autobitlinear, or bitlinear offline",
        )),
    }
}

fn layers(fields: Fields, family: &Family, ropes: &mut Vec<Rope>) -> Result<Vec<LayerConfig>> {
    let count = fields.required("num_hidden_layers", LAYERS)?;
    let heads = fields.required("num_attention_heads", SIZE)?;
    let kv_heads = fields.or("num_key_value_heads", SIZE, heads)?;
    let mlp_size = fields.required("intermediate_size", SIZE)?;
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

    let layer = |(index, kind): (usize, LayerType)| {
        let local = kind == LayerType::Local;
        let mut layer = LayerConfig {
            heads,
            kv_heads,
            head_dim,
            mlp_size: if index >= first_wide { 2 * mlp_size } else { mlp_size },
            window: window.filter(|_| local),
            rope: None,
            kv_source: None,
            delta_net: (kind == LayerType::Recurrent).then(|| delta_net(fields)).transpose()?,
        };
        match overrides {
            Some(overrides) => apply_overrides(overrides, index, &mut layer)?,
            None if !local => layer.head_dim = fields.or("global_head_dim", HEAD_DIM, head_dim)?,
            None => {}
        }
        if has_rope[index] && layer.delta_net.is_none() {
            layer.rope = Some(intern(ropes, rope::read(fields, family, local, layer.head_dim)?));
        }
        Ok(layer)
    };
    layer_types(fields, family, &has_rope)?.into_iter().enumerate().map(layer).collect()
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
}

fn layer_types(fields: Fields, family: &Family, has_rope: &[bool]) -> Result<Vec<LayerType>> {
    let count = has_rope.len();
    let other = match family.attention_period {
        Some(_) => ("linear_attention", LayerType::Recurrent),
        None => ("sliding_attention", LayerType::Local),
    };
    let is_other = |name: String| match name.as_str() {
        "full_attention" => Ok(false),
        name if name == other.0 => Ok(true),
        _ => Err(Error::unsupported(
            format!("the layer type `{name}`"),
            format!("the supported ones are full_attention and {}", other.0),
        )),
    };
    let mut others = match (fields.per_layer("layer_types", TEXT, count)?, family.attention_period)
    {
        (Some(names), _) => names.into_iter().map(is_other).collect::<Result<_>>()?,
        (None, Some(period)) => {
            all_but_every(fields.or("full_attention_interval", SIZE, period)?, count)
        }
        (None, None) => local_layers(fields, family, has_rope)?,
    };
    others[count - 1] &= !family.hf.ends_global;
    Ok(others
        .into_iter()
        .map(|is_other| if is_other { other.1 } else { LayerType::Global })
        .collect())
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
