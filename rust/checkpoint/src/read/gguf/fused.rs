//! Files that store a layer's query, key and value projections as one tensor, `attn_qkv`.

use crate::read::source::{self, Entries, Entry};
use crate::tensor::encoding::Encoding;
use crate::{Error, LayerConfig, Result};

/// Replaces each fused tensor by its three parts, which lie one below the other. Nothing is copied.
pub fn split(entries: &mut Entries, layers: &[LayerConfig], hidden_size: usize) -> Result<()> {
    for (index, layer) in layers.iter().enumerate() {
        let rows = [layer.heads, layer.kv_heads, layer.kv_heads].map(|n| n * layer.head_dim);
        for (end, cols) in [("weight", Some(hidden_size)), ("bias", None)] {
            let name = |part: &str| format!("blk.{index}.attn_{part}.{end}");
            if let Some((fused_name, fused)) = entries.remove_entry(&name("qkv")) {
                let parts = cut(fused_name, &fused, rows, cols)?;
                source::extend(
                    entries,
                    ["q", "k", "v"].map(name).into_iter().zip(parts).collect(),
                )?;
            }
        }
    }
    Ok(())
}

/// A bias has no `cols`.
fn cut(name: String, fused: &Entry, rows: [usize; 3], cols: Option<usize>) -> Result<Vec<Entry>> {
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
    rows.into_iter().map(part).collect()
}
