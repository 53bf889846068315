//! RoPE's parameters in a GGUF file.

use crate::model::family::Family;
use crate::model::rope::{self, Rope, Yarn};
use crate::read::checks::{checked, finite_values};
use crate::read::config::rope_dims;
use crate::read::fields::{COUNT, FLAG, Fields, POSITIONS, POSITIVE, TEXT};
use crate::read::source::Entries;
use crate::{Error, Result};

/// For the layers that see all positions. It takes their divisors out of `entries`.
pub fn global(
    fields: Fields,
    family: &Family,
    entries: &mut Entries,
    head_dim: usize,
) -> Result<Rope> {
    let dims = turned(fields, family, "rope.dimension_count", head_dim)?;
    let theta = fields.or("rope.freq_base", POSITIVE, family.gguf.rope_theta)?;
    let factor = fields.nonzero("rope.scaling.factor")?.or(fields.nonzero("rope.scale_linear")?);
    let mut rope = Rope::from(rope::plain(theta, dims));
    match fields.or("rope.scaling.type", TEXT, "linear".into())?.as_str() {
        "none" => {}
        "linear" => rope::linear_scaling(&mut rope.frequencies, factor.unwrap_or(1.0)),
        "yarn" => rope = yarn(fields, factor.unwrap_or(1.0))?.rope(theta, dims),
        kind => {
            let way_out = "the supported ones are none, linear and yarn";
            return Err(Error::unsupported(format!("the RoPE type `{kind}`"), way_out));
        }
    }
    rope.magnitude *= fields.nonzero("rope.scaling.attn_factor")?.unwrap_or(1.0);
    if let Some((name, entry)) = entries.remove_entry("rope_freqs.weight") {
        let divisors = finite_values(&checked(&name, entry, &[dims / 2])?)?;
        for (frequency, divisor) in rope.frequencies.iter_mut().zip(divisors) {
            *frequency /= divisor;
        }
    }
    Ok(rope)
}

/// For the layers with a window, where they have a RoPE of their own.
pub fn local(fields: Fields, family: &Family, head_dim: usize) -> Result<Rope> {
    let dims = turned(fields, family, "rope.dimension_count_swa", head_dim)?;
    Ok(rope::plain(fields.or("rope.freq_base_swa", POSITIVE, 1e4)?, dims).into())
}

fn turned(fields: Fields, family: &Family, key: &str, head_dim: usize) -> Result<usize> {
    rope_dims(family, &fields.name(key), fields.or(key, COUNT, head_dim)?, head_dim)
}

fn yarn(fields: Fields, factor: f32) -> Result<Yarn> {
    let blend = "rope.scaling.yarn_ext_factor";
    if fields.nonzero(blend)?.is_some_and(|share| share != 1.0) {
        fields.refuse(&[(blend, "a blend of YaRN and linear scaling")])?;
    }
    let context = fields.required("context_length", POSITIONS)?;
    Ok(Yarn {
        factor,
        original_context: fields.or("rope.scaling.original_context_length", POSITIONS, context)?,
        fast: fields.nonzero("rope.scaling.yarn_beta_fast")?,
        slow: fields.nonzero("rope.scaling.yarn_beta_slow")?,
        truncate: fields.or("rope.scaling.yarn_truncate", FLAG, true)?,
        magnitude: fields.nonzero("rope.scaling.yarn_attn_factor")?,
        rates: fields.nonzero("rope.scaling.yarn_log_multiplier")?.map(|rate| [1.0, rate]),
    })
}
