//! Files that store several projections of one input as one tensor.

use crate::model::layout::Layout;
use crate::read::checks::readable_encoding;
use crate::read::source::{self, Entries, Entry};
use crate::tensor::encoding::Encoding;
use crate::{Config, Error, MixerKind, Result};

/// Replaces each fused tensor by its parts, which lie one below the other. Nothing is copied.
pub fn split(entries: &mut Entries, config: &Config, layout: &Layout) -> Result<()> {
    let Layout { prefix, names, .. } = layout;
    for (index, layer) in config.layers.iter().enumerate() {
        let mut split = |whole: &str, parts: &[&str], rows: &[usize]| {
            for (end, cols) in [("weight", Some(config.hidden_size)), ("bias", None)] {
                let name = |stem: &&str| format!("{prefix}{}.{index}.{stem}.{end}", names.layers);
                if let Some((fused_name, fused)) = entries.remove_entry(&name(&whole)) {
                    let pieces = cut(fused_name, &fused, rows, cols)?;
                    source::extend(entries, parts.iter().map(name).zip(pieces).collect())?;
                }
            }
            Ok::<_, Error>(())
        };
        match layer.mixer {
            MixerKind::Attention => {
                let rows = layer.attention_rows(config.attention_gate);
                split(names.qkv, &[names.query, names.key, names.value], &rows)?;
            }
            MixerKind::DeltaNet(sizes) => {
                let (names, rows) = (names.delta_net, [sizes.channels(), sizes.value_width()]);
                split("attn_qkv_gate", &[names.qkv, names.gate], &rows)?;
                split("ssm_beta_alpha", &[names.beta, names.alpha], &[sizes.value_heads; 2])?;
            }
            MixerKind::Convolution { .. } => {}
        }
        if let Some(gate_up) = names.gate_up {
            split(gate_up, &[names.mlp.gate, names.mlp.up], &[layer.mlp_size; 2])?;
        }
    }
    Ok(())
}

/// A bias has no `cols`.
fn cut(name: String, fused: &Entry, rows: &[usize], cols: Option<usize>) -> Result<Vec<Entry>> {
    let shape = |rows: usize| [rows].into_iter().chain(cols).collect::<Vec<_>>();
    let expected = shape(rows.iter().sum());
    if fused.shape != expected {
        return Err(Error::Shape { name, found: fused.shape.clone(), expected });
    }
    let encoding = readable_encoding(&name, fused)?;
    let (block_weights, block_bytes) = encoding.block();
    // I2_S interleaves runs of 128 weights, across the ends of rows.
    let unit = if encoding == Encoding::I2_S { 128 } else { block_weights };
    let mut start = 0;
    let part = |rows: usize| {
        let weights = rows * cols.unwrap_or(1);
        let len = weights / block_weights * block_bytes;
        let bytes = fused.bytes.slice(start, len).filter(|_| weights.is_multiple_of(unit));
        let bytes = bytes.ok_or_else(|| {
            let what = format!("a fused tensor (`{name}`) whose parts share a block");
            Error::unsupported(what, "convert the model without --fuse-qkv")
        })?;
        start += len;
        Ok(Entry { shape: shape(rows), bytes, ..fused.clone() })
    };
    rows.iter().copied().map(part).collect()
}
