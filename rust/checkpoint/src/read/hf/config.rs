//! `config.json`, as models publish it and as `transformers` 5 saves it.

use super::{layers, rope, tensors};
use crate::model::family::{Family, Multipliers, Sizes};
use crate::model::layout::{DeltaNetLayout, Features, Layout, Projections};
use crate::model::names::Names;
use crate::read::config::{activation, share_caches};
use crate::read::fields::{
    COUNT, FLAG, Fields, NUMBER, POSITIONS, POSITIVE, SIZE, TEXT, TOKENS, bad_key,
};
use crate::read::source::Entries;
use crate::{
    Activation, ClustersConfig, Config, DraftHeadKind, Error, Metadata, Result, TokenRounding,
};

const UNSUPPORTED: [(&str, &str); 7] = [
    ("attn_logit_softcapping", "a soft cap on attention scores"),
    ("conv_bias", "a bias in a short convolution"),
    ("lm_head_bias", "a bias on the logits"),
    ("mlp_only_layers", "a list of layers without experts"),
    ("moe_router_enable_expert_bias", "a bias on the choice of experts"),
    ("num_shared_experts", "an ungated shared expert"),
    ("preaffine", "a scale on each projection's input"),
];

/// Keys that some families spell in their own way, and the usual spellings.
const ALIASES: [(&str, &str); 5] = [
    ("block_ff_dim", "intermediate_size"),
    ("norm_eps", "rms_norm_eps"),
    ("num_local_experts", "num_experts"),
    ("tie_embedding", "tie_word_embeddings"),
    ("top_k_experts", "num_experts_per_tok"),
];

pub fn read(json: &Metadata, entries: &Entries) -> Result<(Config, Layout)> {
    let outer = Fields::new(json, "");
    let has_tensor = |text: &str| entries.keys().any(|name| name.contains(text));
    // MiniCPM's own class names its type, so its configs often do not.
    let model_type = match outer.value("architectures").and_then(|list| list.get(0)) {
        Some(class) if class == "MiniCPMForCausalLM" => "minicpm".into(),
        _ => outer.required("model_type", TEXT)?,
    };
    let assisted = model_type.strip_suffix("_assistant").filter(|it| it.starts_with("gemma4"));
    let family = Family::of_model_type(assisted.unwrap_or(&model_type), has_tensor)?;
    let text = json.get("text_config").and_then(|text| text.as_object()).unwrap_or(json);
    let mut merged = built_in(family.hf.defaults);
    merged.extend(text.clone());
    for (own, usual) in ALIASES {
        merged.extend(Fields::new(text, "").value(own).map(|value| (usual.into(), value.clone())));
    }
    let fields = Fields::new(&merged, "");
    fields.refuse(&UNSUPPORTED)?;
    // "vision" concerns image tokens alone.
    if fields.value("use_bidirectional_attention").is_some_and(|value| value != "vision") {
        fields.refuse(&[("use_bidirectional_attention", "bidirectional attention")])?;
    }

    if !fields.or("is_causal", FLAG, true)? {
        let what = "bidirectional attention (`is_causal` is false)";
        return Err(Error::unsupported(what, "choose a model whose attention is causal"));
    }

    let projections = projections(outer, family, entries)?;
    let mut config = config(fields, family)?;
    config.draft_head = assisted.map(|_| assistant(outer, config.vocab_size)).transpose()?;
    let key = "num_kv_shared_layers";
    share_caches(&mut config, key, fields.or(key, COUNT, 0)?)?;
    config.stop_tokens.extend(outer.or("eos_token_id", TOKENS, vec![])?);
    config.token_rounding = match projections {
        Projections::Plain => None,
        Projections::Citric => Some(TokenRounding::CITRIC),
        Projections::Masters | Projections::Packed { .. } => Some(TokenRounding::BITNET),
    };

    let attention_bias = fields.or("attention_bias", FLAG, false)?;
    let (prefix, head) = tensors::prefix_and_head(entries);
    let tied = fields.or("tie_word_embeddings", FLAG, false)?;
    let tied = outer.or("tie_word_embeddings", FLAG, tied)?;
    let is_headless = !tied && prefix.is_empty() && !has_tensor(head);
    let layout = Layout {
        names: Names { head, ..family.hf.names },
        prefix,
        features: Features {
            qkv_bias: family.features.qkv_bias || attention_bias,
            output_bias: attention_bias && !family.features.qkv_bias,
            mlp_bias: fields.or("mlp_bias", FLAG, family.features.mlp_bias)?,
            post_norms: family.features.post_norms && fields.or("use_sandwich_norm", FLAG, true)?,
            head_gates: family.features.head_gates
                && fields.or("use_attention_gate", FLAG, true)?,
            choice_bias: family.features.choice_bias && fields.or("use_expert_bias", FLAG, true)?,
            ..family.features
        },
        projections,
        tied: tied || is_headless,
        is_headless,
        norm_offset: family.hf.norm_offset,
        interleaved: false,
        alternating_experts: family.hf.alternating_experts,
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
        layers: layers::read(fields, family, &mut ropes)?,
        ropes,
        hidden_size: fields.required("hidden_size", SIZE)?,
        vocab_size: fields.required("vocab_size", SIZE)?,
        context: fields.required("max_position_embeddings", POSITIONS)?,
    });
    config.norm_eps = fields.or("rms_norm_eps", NUMBER, config.norm_eps)?;
    config.activation = match family.activation {
        Some(Activation::Clamped { limit, slope, shift }) => Activation::Clamped {
            limit: fields.or("swiglu_limit", POSITIVE, limit)?,
            slope: fields.or("swiglu_alpha", POSITIVE, slope)?,
            shift,
        },
        _ => {
            let name = fields.or("hidden_act", TEXT, "silu".into())?;
            activation(&fields.or("hidden_activation", TEXT, name)?)?
        }
    };
    let score_width = fields.optional("query_pre_attn_scalar", POSITIVE)?;
    if let Some(width) = score_width.filter(|_| !family.normed_attention) {
        config.attention_scale = width.sqrt().recip();
    }
    let factor = |key| fields.or(key, POSITIVE, 1.0);
    match family.multipliers {
        Multipliers::None => {}
        Multipliers::Plain => {
            config.embedding_scale = factor("embedding_multiplier")?;
            config.attention_scale = factor("attention_multiplier")?;
            config.residual_scale = factor("residual_multiplier")?;
            config.logit_scale = factor("logits_scaling")?.recip();
        }
        Multipliers::Relative => {
            config.embedding_scale = factor("scale_emb")?;
            config.residual_scale = factor("scale_depth")? / (config.layers.len() as f32).sqrt();
            config.logit_scale = factor("dim_model_base")? / config.hidden_size as f32;
        }
    }
    config.query_growth = rope::query_growth(fields)?;
    config.logit_softcap = fields.optional("final_logit_softcapping", POSITIVE)?;
    config.per_layer_input_size =
        fields.optional("hidden_size_per_layer_input", COUNT)?.filter(|&size| size > 0);
    config.bos_token = fields.or("bos_token_id", TOKENS, vec![])?.first().copied();
    config.stop_tokens = fields.or("eos_token_id", TOKENS, vec![])?;
    Ok(config)
}

fn assistant(fields: Fields, vocab_size: usize) -> Result<DraftHeadKind> {
    let count = fields.or("num_centroids", SIZE, 2048)?;
    let used = fields.or("centroid_intermediate_top_k", SIZE, 32)?.min(count);
    let has_clusters = fields.or("use_ordered_embeddings", FLAG, false)?;
    if has_clusters && !vocab_size.is_multiple_of(count) {
        return Err(bad_key("num_centroids", count, "a divisor of `vocab_size`"));
    }
    Ok(DraftHeadKind::Assistant {
        target_size: fields.or("backbone_hidden_size", SIZE, 1536)?,
        clusters: has_clusters.then_some(ClustersConfig { count, used }),
    })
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
    if method == "mxfp4" && family.hf.alternating_experts {
        return Ok(Projections::Plain);
    }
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
