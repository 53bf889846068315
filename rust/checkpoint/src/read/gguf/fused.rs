//! Files that store several projections of one input as one tensor.

use crate::read::source::{self, Entries, Entry};
use crate::tensor::encoding::Encoding;
use crate::{Config, Error, Result};

/// Replaces each fused tensor by its parts, which lie one below the other. Nothing is copied.
pub fn split(entries: &mut Entries, config: &Config) -> Result<()> {
    for (index, layer) in config.layers.iter().enumerate() {
        let mut split = |whole: &str, parts: &[&str], rows: &[usize]| {
            for (end, cols) in [("weight", Some(config.hidden_size)), ("bias", None)] {
                let name = |stem: &&str| format!("blk.{index}.{stem}.{end}");
                if let Some((fused_name, fused)) = entries.remove_entry(&name(&whole)) {
                    let pieces = cut(fused_name, &fused, rows, cols)?;
                    source::extend(entries, parts.iter().map(name).zip(pieces).collect())?;
                }
            }
            Ok::<_, Error>(())
        };
        if let Some(sizes) = layer.delta_net {
            let rows = [sizes.channels(), sizes.value_width()];
            split("attn_qkv_gate", &["attn_qkv", "attn_gate"], &rows)?;
            split("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"], &[sizes.value_heads; 2])?;
        } else {
            let rows = layer.attention_rows(config.attention_gate);
            split("attn_qkv", &["attn_q", "attn_k", "attn_v"], &rows)?;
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
    let encoding = fused.encoding.clone().map_err(Error::Damaged)?;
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
