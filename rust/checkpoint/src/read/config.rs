//! The steps that reading a `config.json` and reading GGUF keys have in common.

use super::fields::bad_key;
use crate::model::family::{Family, PartialRope};
use crate::{Activation, Config, Error, LayerConfig, MixerKind, Result};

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

/// Checks the number of dimensions that RoPE turns, which `key` sets.
pub fn rope_dims(family: &Family, key: &str, dims: usize, head_dim: usize) -> Result<usize> {
    if dims != head_dim && family.partial_rope != PartialRope::Start {
        let what = format!("RoPE over part of a head (`{key}`) in a {} model", family.name);
        return Err(Error::unsupported(what, "RoPE must turn whole heads"));
    }
    match (2..=head_dim).contains(&dims) && dims.is_multiple_of(2) {
        true => Ok(dims),
        false => {
            let expected = format!("set to turn an even number of them, from 2 to {head_dim}");
            Err(bad_key(key, format!("set to turn {dims} dimensions"), expected))
        }
    }
}

/// For each layer, false if it is a `period`th one and true otherwise.
pub fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
}

/// Lets each of the last `shared` layers read the cache of the last earlier layer of its kind.
pub fn share_caches(config: &mut Config, key: &str, shared: usize) -> Result<()> {
    if config.draft_head.is_some() {
        // Which of its target's layers each reads is settled when the two meet.
        config.layers.iter_mut().for_each(|layer| layer.kv_source = Some(0));
        return Ok(());
    }
    let first = config.layers.len().saturating_sub(shared);
    let (owners, readers) = config.layers.split_at_mut(first);
    for reader in readers {
        let shape = |layer: &LayerConfig| (layer.mixer, layer.kv_heads, layer.head_dim);
        let source =
            owners.iter().rposition(|owner| owner.window == reader.window).filter(|&source| {
                reader.mixer == MixerKind::Attention && shape(&owners[source]) == shape(reader)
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
    if let Some(experts) = config.layers.iter().find_map(|l| l.experts.filter(|e| e.used > e.count))
    {
        let expected = format!("at most the {} experts", experts.count);
        return Err(bad_key("num_experts_per_tok", experts.used, expected));
    }
    for layer in &config.layers {
        let MixerKind::DeltaNet(sizes) = layer.mixer else { continue };
        if !sizes.value_heads.is_multiple_of(sizes.key_heads) {
            let expected = format!("a divisor of the {} value heads", sizes.value_heads);
            return Err(bad_key("linear_num_key_heads", sizes.key_heads, expected));
        }
        if config.activation != Activation::Silu {
            let what = "an activation other than silu in a Gated DeltaNet layer";
            return Err(Error::unsupported(what, "choose a model without it"));
        }
    }
    for rope in &config.ropes {
        let short = rope.short.iter().flat_map(|(frequencies, _)| frequencies);
        if !rope
            .frequencies
            .iter()
            .chain(short)
            .chain([&rope.magnitude])
            .all(|value| value.is_finite())
        {
            return Err(bad_key(
                "rope",
                "set to give infinite frequencies",
                "set to give finite ones",
            ));
        }
        config.context = config.context.max(rope.context);
    }
    let in_vocabulary = |token: &u32| (*token as usize) < config.vocab_size;
    config.bos_token = config.bos_token.filter(in_vocabulary);
    for tokens in [&mut config.stop_tokens, &mut config.suppressed_tokens] {
        tokens.retain(in_vocabulary);
        tokens.sort_unstable();
        tokens.dedup();
    }
    Ok(())
}
