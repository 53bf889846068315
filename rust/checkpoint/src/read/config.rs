//! The steps that reading a `config.json` and reading GGUF keys have in common.

use super::fields::bad_key;
use crate::{Activation, Config, Error, Result};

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

/// For each layer, false if it is a `period`th one and true otherwise.
pub fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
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
