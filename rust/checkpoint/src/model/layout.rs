//! Which tensors a model has, what its file calls them, and how it stores them.

use crate::read::fields::bad_key;
use crate::{Activation, Config, Error, Result};

/// The parts of a layer that only some families have.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub head_norms: bool,
    pub sub_norms: bool,
    pub post_norms: bool,
    pub layer_scalar: bool,
    /// `down` and the per-layer projections lose too much at 4 bits.
    pub sensitive_outputs: bool,
}

impl Parts {
    pub const LLAMA: Self = Self {
        qkv_bias: false,
        output_bias: false,
        mlp_bias: false,
        head_norms: false,
        sub_norms: false,
        post_norms: false,
        layer_scalar: false,
        sensitive_outputs: false,
    };
    pub const QWEN2: Self = Self { qkv_bias: true, ..Self::LLAMA };
    pub const QWEN3: Self = Self { head_norms: true, ..Self::LLAMA };
    pub const BITNET: Self = Self { sub_norms: true, ..Self::LLAMA };
    pub const GEMMA3: Self = Self { head_norms: true, post_norms: true, ..Self::LLAMA };
    pub const GEMMA4: Self = Self { layer_scalar: true, sensitive_outputs: true, ..Self::GEMMA3 };
}

/// How the seven projections of a layer are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projections {
    /// As their type says, times an optional `.scale`.
    Plain,
    /// Citric's trit5 or int8, times `.scale`. The file is trusted for lengths, not shapes.
    Citric,
    /// Floats that BitNet rounds to ternary.
    Masters,
    /// Four rows a byte, times `.weight_scale` or divided by it.
    Packed { divide: bool },
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub names: Names,
    /// Goes before each name but the head's.
    pub prefix: &'static str,
    pub parts: Parts,
    pub projections: Projections,
    /// Whether the embedding serves as the head when the file has none.
    pub tied: bool,
    /// Added to every norm's weights.
    pub norm_offset: f32,
    /// Whether Q and K have RoPE's pairs side by side.
    pub interleaved: bool,
}

/// Tensor names, without `.weight` and the like. From `attention_norm` on they are within a layer.
#[derive(Clone, Copy, Debug)]
pub struct Names {
    pub embedding: &'static str,
    pub head: &'static str,
    pub final_norm: &'static str,
    pub per_layer_table: &'static str,
    pub per_layer_input_projection: &'static str,
    pub per_layer_input_norm: &'static str,
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
    pub attention_sub_norm: &'static str,
    pub output: &'static str,
    pub post_attention_norm: &'static str,
    pub mlp_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub mlp_sub_norm: &'static str,
    pub down: &'static str,
    pub post_mlp_norm: &'static str,
    pub per_layer_gate: &'static str,
    pub per_layer_projection: &'static str,
    pub per_layer_norm: &'static str,
    /// In full.
    pub scalar: &'static str,
}

pub fn activation(name: &str) -> Result<Activation> {
    match name {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
        "relu2" => Ok(Activation::ReluSquared),
        _ => Err(Error::unsupported(
            format!("the activation `{name}`"),
            "the supported ones are silu, gelu_pytorch_tanh and relu2",
        )),
    }
}

/// For each layer, whether it has a window, when every `period`th has none.
pub fn periodic_windows(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
}

/// Lets each of the last `shared` layers read the cache of the last earlier layer of its kind.
pub fn share_caches(config: &mut Config, key: &str, shared: usize) -> Result<()> {
    let first = config.layers.len().saturating_sub(shared);
    let (owners, readers) = config.layers.split_at_mut(first);
    for reader in readers {
        let source =
            owners.iter().rposition(|owner| owner.window == reader.window).filter(|&source| {
                (owners[source].kv_heads, owners[source].head_dim)
                    == (reader.kv_heads, reader.head_dim)
            });
        let expected = "low enough that each kind of layer occurs before the shared ones";
        reader.kv_source = Some(source.ok_or_else(|| bad_key(key, shared, expected))?);
    }
    Ok(())
}

/// Checks what no single key shows, and tidies the token ids.
pub fn finish(config: &mut Config) -> Result<()> {
    if let Some(layer) = config.layers.iter().find(|l| !l.heads.is_multiple_of(l.kv_heads)) {
        let expected = format!("a divisor of the {} query heads", layer.heads);
        return Err(bad_key("num_key_value_heads", layer.kv_heads, expected));
    }
    if !config.ropes.iter().flatten().all(|frequency| frequency.is_finite()) {
        return Err(bad_key("rope", "set to give infinite frequencies", "set to give finite ones"));
    }
    let in_vocabulary = |token: &u32| (*token as usize) < config.vocab_size;
    config.bos_token = config.bos_token.filter(in_vocabulary);
    config.stop_tokens.retain(in_vocabulary);
    config.stop_tokens.sort_unstable();
    config.stop_tokens.dedup();
    Ok(())
}
