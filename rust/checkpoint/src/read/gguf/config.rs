//! The config of a GGUF file, from its keys.

use super::{end_tokens, layers, rope, rotation};
use crate::model::families::GGUF_ASSISTANT;
use crate::model::family::{Family, Multipliers, Sizes};
use crate::model::layout::{DeltaNetLayout, Features, Layout, Projections};
use crate::model::names::Names;
use crate::read::config::{activation, share_caches};
use crate::read::fields::{
    COUNT, FLAG, Fields, NUMBER, POSITIONS, POSITIVE, SIZE, TEXT, TOKENS, bad_key,
};
use crate::read::fused;
use crate::read::source::{Entries, matrix_entry};
use crate::tensor::encoding::Encoding;
use crate::{Activation, Config, DraftHeadKind, Error, HeadOrder, Metadata, Result, TokenRounding};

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
    let table = matrix_entry(entries, Names::GGUF.embedding)
        .ok_or_else(|| Error::MissingTensor(format!("{}.weight", Names::GGUF.embedding)))?;
    let (mut ropes, is_assistant) = (Vec::new(), architecture == GGUF_ASSISTANT);
    let further_layers =
        if is_assistant { 0 } else { fields.or("nextn_predict_layers", COUNT, 0)? };
    let mut config = family.config(Sizes {
        vocab_size: SIZE.read("the number of embeddings", &table.shape.first().copied().into())?,
        hidden_size: fields.required("embedding_length", SIZE)?,
        layers: layers::read(fields, family, further_layers, entries, &mut ropes)?,
        ropes,
        context: fields.required("context_length", POSITIONS)?,
    });
    if is_assistant {
        let target_size = fields.required("embedding_length_out", SIZE)?;
        config.draft_head = Some(DraftHeadKind::Assistant { target_size, clusters: None });
    }
    config.activation = family.activation.unwrap_or(family.gguf.activation);
    (family.gguf.infer)(&architecture, &mut config);
    apply_keys(fields, family, &mut config)?;

    // I2_S is bitnet.cpp's type, so a Llama stored in it is a BitNet model, as Falcon-E is.
    let is_bitnet =
        family.features.sub_norms || entries.values().any(|e| e.encoding == Ok(Encoding::I2_S));
    config.token_rounding = is_bitnet.then_some(TokenRounding::BITNET);
    let tokenizer = Fields::new(metadata, "tokenizer.ggml.");
    config.bos_token = tokenizer.or("bos_token_id", TOKENS, vec![])?.first().copied();
    config.stop_tokens = end_tokens::read(tokenizer)?;
    config.suppressed_tokens = tokenizer.or("suppress_tokens", TOKENS, vec![])?;

    let names = family.gguf.names;
    let has = |end: &str| entries.keys().any(|name| name.ends_with(end));
    let has_bias = |stem: &str| has(&format!(".{stem}.bias"));
    let layout = Layout {
        names,
        prefix: "",
        features: Features {
            qkv_bias: family.features.qkv_bias || has_bias(names.query) || has_bias(names.qkv),
            output_bias: has_bias(names.output),
            mlp_bias: family.features.mlp_bias || has_bias(names.mlp.down),
            choice_bias: family.features.choice_bias && has(names.experts.choice_bias),
            ..family.features
        },
        projections: Projections::Plain,
        tied: matrix_entry(entries, names.head).is_none(),
        is_headless: false,
        norm_offset: 0.0,
        interleaved: family.gguf.interleaved,
        alternating_experts: false,
        delta_net: DeltaNetLayout { log_rates: false, order: HeadOrder::Tiled, rotated_order },
    };
    fused::split(entries, &config, &layout)?;
    Ok((config, layout))
}

/// Replaces the family's defaults by what the file says.
fn apply_keys(fields: Fields, family: &Family, config: &mut Config) -> Result<()> {
    config.norm_eps = fields.required("attention.layer_norm_rms_epsilon", NUMBER)?;
    if let Some(name) = fields.optional("hidden_activation", TEXT)? {
        config.activation = activation(&name)?;
    }
    config.attention_scale = fields.nonzero("attention.scale")?.unwrap_or(config.attention_scale);
    if let Activation::Clamped { limit, .. } = &mut config.activation {
        let key = "swiglu_clamp_exp";
        let limits = fields.per_layer(key, POSITIVE, config.layers.len())?.unwrap_or(vec![*limit]);
        if limits.iter().any(|&other| other != limits[0]) {
            return Err(bad_key(&fields.name(key), format!("{limits:?}"), "alike in all layers"));
        }
        *limit = limits[0];
    }
    if family.multipliers != Multipliers::None {
        // The first MiniCPM files lack these keys, and llama.cpp guesses them.
        let factor = |key| match family.multipliers {
            Multipliers::Relative => fields.required(key, POSITIVE),
            _ => Ok(fields.nonzero(key)?.unwrap_or(1.0)),
        };
        config.embedding_scale = factor("embedding_scale")?;
        config.residual_scale = factor("residual_scale")?;
        // The key holds a divisor.
        config.logit_scale = factor("logit_scale")?.recip();
    }
    config.query_growth = rope::query_growth(fields)?;
    config.logit_softcap = fields.nonzero("final_logit_softcapping")?;
    config.per_layer_input_size =
        fields.optional("embedding_length_per_layer_input", COUNT)?.filter(|&size| size > 0);
    let key = "attention.shared_kv_layers";
    share_caches(config, &fields.name(key), fields.or(key, COUNT, 0)?)
}
