//! The config and the tensor names of a GGUF file.

use serde_json::Value;

use super::{end_tokens, fused};
use crate::bind::{checked, finite_values};
use crate::model::layout::{self, Layout, Names, Parts, Projections};
use crate::model::rope;
use crate::read::fields::{
    COUNT, FLAG, Fields, HEAD_DIM, LAYERS, NUMBER, POSITIONS, POSITIVE, SIZE, TEXT, TOKENS,
};
use crate::read::source::Entries;
use crate::tensor::encoding::Encoding;
use crate::{Activation, Config, Error, LayerConfig, Metadata, Result, TokenRounding};

const NAMES: Names = Names {
    embedding: "token_embd",
    head: "output",
    final_norm: "output_norm",
    per_layer_table: "per_layer_token_embd",
    per_layer_input_projection: "per_layer_model_proj",
    per_layer_input_norm: "per_layer_proj_norm",
    layers: "blk",
    attention_norm: "attn_norm",
    query: "attn_q",
    key: "attn_k",
    value: "attn_v",
    query_norm: "attn_q_norm",
    key_norm: "attn_k_norm",
    attention_sub_norm: "attn_sub_norm",
    output: "attn_output",
    post_attention_norm: "post_attention_norm",
    mlp_norm: "ffn_norm",
    gate: "ffn_gate",
    up: "ffn_up",
    mlp_sub_norm: "ffn_sub_norm",
    down: "ffn_down",
    post_mlp_norm: "post_ffw_norm",
    per_layer_gate: "inp_gate",
    per_layer_projection: "proj",
    per_layer_norm: "post_norm",
    scalar: "layer_output_scale.weight",
};

/// The embedding table of Microsoft's BitNet b1.58 2B4T.
const BITNET_2B4T_TABLE: [usize; 2] = [128_256, 2560];

/// Gemma 3 27B scales scores by `hidden / heads`, which its files do not say.
const GEMMA3_27B_LAYERS: usize = 62;

/// What an architecture's name implies.
#[derive(Clone, Copy)]
struct Family {
    name: &'static str,
    parts: Parts,
    activation: Activation,
    interleaved: bool,
    /// Every so many layers has no window, and the others have a RoPE of their own.
    window_period: Option<usize>,
    scaled_embedding: bool,
    /// Whether value heads pass through a norm, and scores go unscaled.
    normed_attention: bool,
    theta: f32,
}

fn family(architecture: &str) -> Result<Family> {
    let plain = Family {
        name: "llama",
        parts: Parts::LLAMA,
        activation: Activation::Silu,
        interleaved: false,
        window_period: None,
        scaled_embedding: false,
        normed_attention: false,
        theta: 1e4,
    };
    let gemma = Family {
        activation: Activation::GeluTanh,
        window_period: Some(6),
        scaled_embedding: true,
        theta: 1e6,
        ..plain
    };
    Ok(match architecture {
        "llama" => Family { interleaved: true, ..plain },
        "qwen2" => Family { name: "qwen2", parts: Parts::QWEN2, ..plain },
        "qwen3" => Family { name: "qwen3", parts: Parts::QWEN3, ..plain },
        "bitnet" | "bitnet-b1.58" | "bitnet-25" => {
            Family { name: "bitnet", parts: Parts::BITNET, ..plain }
        }
        "gemma3" => Family { name: "gemma3", parts: Parts::GEMMA3, ..gemma },
        "gemma4" => {
            Family { name: "gemma4", parts: Parts::GEMMA4, normed_attention: true, ..gemma }
        }
        _ => return Err(Error::unknown_architecture(architecture)),
    })
}

pub fn check_architecture(architecture: &str) -> Result<()> {
    family(architecture).map(drop)
}

/// BitNet files do not name their activation, and converters file either kind of model under either
/// architecture. 2B4T has squared ReLU and grouped key heads. 1bitLLM's models have neither.
fn is_like_2b4t(architecture: &str, table: &[usize], layer: &LayerConfig) -> bool {
    let has_grouped_heads = layer.kv_heads < layer.heads;
    match architecture {
        "bitnet" => table == BITNET_2B4T_TABLE,
        "bitnet-b1.58" | "bitnet-25" => table == BITNET_2B4T_TABLE || has_grouped_heads,
        _ => false,
    }
}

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
    let mut family = family(&architecture)?;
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
    let table_name = format!("{}.weight", NAMES.embedding);
    let table = entries.get(&table_name).ok_or(Error::MissingTensor(table_name))?.shape.clone();

    let hidden_size = fields.required("embedding_length", SIZE)?;
    let mut ropes = Vec::new();
    let layers = layers(fields, family, entries, &mut ropes)?;
    fused::split(entries, &layers, hidden_size)?;
    if is_like_2b4t(&architecture, &table, &layers[0]) {
        family.activation = Activation::ReluSquared;
    }
    let score_width = match (family.name, layers.len()) {
        _ if family.normed_attention => 1,
        ("gemma3", GEMMA3_27B_LAYERS) => (hidden_size / layers[0].heads).max(1),
        _ => layers[0].head_dim,
    };
    let activation =
        fields.optional("hidden_activation", TEXT)?.map(|name| layout::activation(&name));
    // I2_S is bitnet.cpp's type, so a Llama stored in it is a BitNet model, as Falcon-E is.
    let is_bitnet =
        family.parts.sub_norms || entries.values().any(|e| e.encoding == Ok(Encoding::I2_S));
    let tokenizer = Fields::new(metadata, "tokenizer.ggml.");
    let mut config = Config {
        architecture: family.name.into(),
        vocab_size: SIZE.read("the number of embeddings", &table.first().copied().into())?,
        hidden_size,
        context: fields.required("context_length", POSITIONS)?,
        layers,
        ropes,
        norm_eps: fields.required("attention.layer_norm_rms_epsilon", NUMBER)?,
        embedding_scale: if family.scaled_embedding { (hidden_size as f32).sqrt() } else { 1.0 },
        attention_scale: nonzero(fields, "attention.scale")?
            .unwrap_or((score_width as f32).sqrt().recip()),
        activation: activation.transpose()?.unwrap_or(family.activation),
        residual_scale: 1.0,
        logit_scale: 1.0,
        value_norm: family.normed_attention,
        logit_softcap: nonzero(fields, "final_logit_softcapping")?,
        per_layer_input_size: fields
            .optional("embedding_length_per_layer_input", COUNT)?
            .filter(|&size| size > 0),
        token_rounding: is_bitnet.then_some(TokenRounding::BITNET),
        bos_token: tokenizer.or("bos_token_id", TOKENS, vec![])?.first().copied(),
        stop_tokens: end_tokens::read(tokenizer)?,
    };
    let key = "attention.shared_kv_layers";
    layout::share_caches(&mut config, &fields.name(key), fields.or(key, COUNT, 0)?)?;

    let has_bias = |name: &str| entries.contains_key(&format!("{}.0.{name}.bias", NAMES.layers));
    let layout = Layout {
        names: NAMES,
        prefix: "",
        parts: Parts {
            qkv_bias: family.parts.qkv_bias || has_bias(NAMES.query),
            output_bias: has_bias(NAMES.output),
            mlp_bias: has_bias(NAMES.down),
            ..family.parts
        },
        projections: Projections::Plain,
        tied: !entries.contains_key(&format!("{}.weight", NAMES.head)),
        norm_offset: 0.0,
        interleaved: family.interleaved,
    };
    Ok((config, layout))
}

/// GGUF writes "none" as zero.
fn nonzero(fields: Fields, key: &str) -> Result<Option<f32>> {
    Ok(fields.optional(key, NUMBER)?.filter(|&value| value > 0.0))
}

fn layers(
    fields: Fields,
    family: Family,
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
        _ => match fields.optional(pattern, COUNT)?.or(family.window_period) {
            Some(period) => layout::periodic_windows(period, count),
            None => vec![true; count],
        },
    };
    let global_rope = global_frequencies(fields, family, entries, global_dim)?;
    let local_rope = match family.window_period {
        None if local_dim == global_dim => global_rope.clone(),
        _ => rope::plain(fields.or("rope.freq_base_swa", POSITIVE, 1e4)?, local_dim),
    };
    let layer = |index: usize| {
        let frequencies = if local[index] { &local_rope } else { &global_rope };
        LayerConfig {
            heads: heads[index],
            kv_heads: kv_heads[index],
            head_dim: 2 * frequencies.len(),
            mlp_size: mlp_sizes[index],
            window: window.filter(|_| local[index]),
            rope: Some(rope::intern(ropes, frequencies.clone())),
            kv_source: None,
        }
    };
    Ok((0..count).map(layer).collect())
}

fn global_frequencies(
    fields: Fields,
    family: Family,
    entries: &mut Entries,
    head_dim: usize,
) -> Result<Vec<f32>> {
    if fields.or("rope.scaling.attn_factor", NUMBER, 1.0)? != 1.0 {
        fields.refuse(&[("rope.scaling.attn_factor", "a factor on RoPE's magnitude")])?;
    }
    let mut frequencies =
        rope::plain(fields.or("rope.freq_base", POSITIVE, family.theta)?, head_dim);
    match fields.or("rope.scaling.type", TEXT, "linear".into())?.as_str() {
        "none" => {}
        "linear" => {
            let factor =
                nonzero(fields, "rope.scaling.factor")?.or(nonzero(fields, "rope.scale_linear")?);
            rope::slow_down(&mut frequencies, factor.unwrap_or(1.0));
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
