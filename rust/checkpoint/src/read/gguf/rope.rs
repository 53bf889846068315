//! RoPE's parameters in a GGUF file.

use crate::model::family::Family;
use crate::model::rope::{self, Rope, Yarn};
use crate::read::checks::{checked, finite_values};
use crate::read::config::rope_dims;
use crate::read::fields::{COUNT, FLAG, Fields, POSITIONS, POSITIVE, TEXT};
use crate::read::source::Entries;
use crate::{Error, QueryGrowth, Result};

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
    let scaling = fields.or("rope.scaling.type", TEXT, "linear".into())?;
    match scaling.as_str() {
        "none" | "longrope" => {}
        "linear" => rope::linear_scaling(&mut rope.frequencies, factor.unwrap_or(1.0)),
        "yarn" => rope = yarn(fields, family, factor.unwrap_or(1.0))?.rope(theta, dims),
        kind => {
            let way_out = "the supported ones are none, linear, yarn and longrope";
            return Err(Error::unsupported(format!("the RoPE type `{kind}`"), way_out));
        }
    }
    rope.magnitude *= fields.nonzero("rope.scaling.attn_factor")?.unwrap_or(1.0);

    let [plain, short, long] =
        ["rope_freqs", "rope_factors_short", "rope_factors_long"].map(|it| format!("{it}.weight"));
    let (has_plain, has_long) = (entries.contains_key(&plain), entries.contains_key(&long));
    let mut divisors = |name: String| match entries.remove(&name) {
        Some(entry) => finite_values(&checked(&name, entry, &[dims / 2])?),
        None => Err(Error::MissingTensor(name)),
    };
    if has_plain {
        rope.frequencies = rope::divided(&rope.frequencies, &divisors(plain)?);
    }
    if has_long || scaling == "longrope" {
        let (long, short) = (divisors(long)?, divisors(short)?);
        rope = rope.long(&short, &long, original_context(fields)?);
    }
    Ok(rope)
}

pub fn query_growth(fields: Fields) -> Result<Option<QueryGrowth>> {
    let growth = |rate| Ok(QueryGrowth { rate, period: original_context(fields)? });
    fields.nonzero("attention.temperature_scale")?.map(growth).transpose()
}

fn original_context(fields: Fields) -> Result<usize> {
    let context = fields.required("context_length", POSITIONS)?;
    fields.or("rope.scaling.original_context_length", POSITIONS, context)
}

/// For the layers with a window, where they have a RoPE of their own.
pub fn local(fields: Fields, family: &Family, head_dim: usize) -> Result<Rope> {
    let dims = turned(fields, family, "rope.dimension_count_swa", head_dim)?;
    Ok(rope::plain(fields.or("rope.freq_base_swa", POSITIVE, 1e4)?, dims).into())
}

fn turned(fields: Fields, family: &Family, key: &str, head_dim: usize) -> Result<usize> {
    rope_dims(family, &fields.name(key), fields.or(key, COUNT, head_dim)?, head_dim)
}

fn yarn(fields: Fields, family: &Family, factor: f32) -> Result<Yarn> {
    let blend = "rope.scaling.yarn_ext_factor";
    if fields.nonzero(blend)?.is_some_and(|share| share != 1.0) {
        fields.refuse(&[(blend, "a blend of YaRN and linear scaling")])?;
    }
    Ok(Yarn {
        factor,
        original_context: original_context(fields)?,
        fast: fields.nonzero("rope.scaling.yarn_beta_fast")?,
        slow: fields.nonzero("rope.scaling.yarn_beta_slow")?,
        truncate: fields.or("rope.scaling.yarn_truncate", FLAG, family.gguf.yarn_truncate)?,
        magnitude: fields.nonzero("rope.scaling.yarn_attn_factor")?,
        rates: fields.nonzero("rope.scaling.yarn_log_multiplier")?.map(|rate| [1.0, rate]),
    })
}
