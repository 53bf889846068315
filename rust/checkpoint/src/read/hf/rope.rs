//! RoPE's parameters, which configs spell in an older and a newer way.

use crate::model::family::{Family, PartialRope};
use crate::model::rope::{self, Llama3Scaling, Rope, Yarn};
use crate::read::config::rope_dims;
use crate::read::fields::{FLAG, Fields, POSITIONS, POSITIVE, TEXT, bad_key};
use crate::{Error, Metadata, QueryGrowth, Result};

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// For a layer with a window if `local`.
pub fn read(fields: Fields, family: &Family, local: bool, head_dim: usize) -> Result<Rope> {
    let own_rope = local && family.local_rope;
    let kind = if local { "sliding_attention" } else { "full_attention" };
    let saved = match fields.object("rope_parameters")? {
        Some(all) if family.local_rope => all.object(kind)?,
        all => all,
    };
    let published = if own_rope { None } else { fields.object("rope_scaling")? };

    let mut theta =
        fields.or(if own_rope { "rope_local_base_freq" } else { "rope_theta" }, POSITIVE, 1e4)?;
    for parameters in [saved, published].into_iter().flatten() {
        theta = parameters.or("rope_theta", POSITIVE, theta)?;
    }
    let none = Metadata::new();
    let parameters = published.or(saved).unwrap_or(Fields::new(&none, ""));
    let mut rope_type =
        parameters.or("rope_type", TEXT, parameters.or("type", TEXT, "default".into())?)?;
    if rope_type == "default" && family.partial_rope == PartialRope::Proportional {
        rope_type = "proportional".into();
    }
    let key = "partial_rotary_factor";
    let share = parameters.or(key, POSITIVE, fields.or(key, POSITIVE, 1.0)?)?;
    let turning = (share * head_dim as f32) as usize;
    let dims = match rope_type.as_str() {
        "proportional" => head_dim,
        _ => rope_dims(family, key, turning, head_dim)?,
    };

    let mut frequencies = rope::plain(theta, dims);
    let number = |key| parameters.required(key, POSITIVE);
    match rope_type.as_str() {
        "default" => {}
        "linear" => rope::linear_scaling(&mut frequencies, number("factor")?),
        "llama3" => {
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            if high <= low {
                return Err(bad_key("high_freq_factor", high, "above `low_freq_factor`"));
            }
            let factor = number("factor")?;
            let original_context = number(ORIGINAL_CONTEXT)?;
            rope::llama3_scaling(
                &mut frequencies,
                Llama3Scaling { factor, low, high, original_context },
            );
        }
        "yarn" if parameters.value("long_factor").is_none() => {
            return Ok(yarn(fields, parameters)?.rope(theta, dims));
        }
        // Early Phi-3 configs have the other two names for it.
        "longrope" | "su" | "yarn" => return long(fields, parameters, frequencies),
        "proportional" => {
            frequencies.iter_mut().skip(turning / 2).for_each(|frequency| *frequency = 0.0);
            rope::linear_scaling(&mut frequencies, parameters.or("factor", POSITIVE, 1.0)?);
        }
        _ => {
            let way_out =
                "the supported ones are default, linear, llama3, yarn, longrope and proportional";
            return Err(Error::unsupported(format!("the RoPE type `{rope_type}`"), way_out));
        }
    }
    Ok(frequencies.into())
}

/// Configs keep it among RoPE's parameters.
pub fn query_growth(fields: Fields) -> Result<Option<QueryGrowth>> {
    let parameters = fields.object("rope_scaling")?.or(fields.object("rope_parameters")?);
    let Some(parameters) = parameters else { return Ok(None) };
    let growth =
        |rate| Ok(QueryGrowth { rate, period: parameters.required(ORIGINAL_CONTEXT, POSITIONS)? });
    parameters.nonzero("llama_4_scaling_beta")?.map(growth).transpose()
}

/// The context that the model was first trained with, and the factor by which it was stretched.
fn stretch(fields: Fields, parameters: Fields) -> Result<(usize, f32)> {
    let context = fields.required("max_position_embeddings", POSITIONS)?;
    let original = parameters.or(ORIGINAL_CONTEXT, POSITIONS, context)?;
    let original = fields.or(ORIGINAL_CONTEXT, POSITIONS, original)?;
    Ok((original, parameters.or("factor", POSITIVE, context as f32 / original as f32)?))
}

fn long(fields: Fields, parameters: Fields, frequencies: Vec<f32>) -> Result<Rope> {
    let (original_context, factor) = stretch(fields, parameters)?;
    let pairs = frequencies.len();
    let divisors = |key| match parameters.list(key, POSITIVE)? {
        list if list.len() == pairs => Ok(list),
        list => {
            Err(bad_key(key, format!("a list of {}", list.len()), format!("a list of {pairs}")))
        }
    };
    let magnitude = (1.0 + factor.max(1.0).ln() / (original_context as f32).ln()).sqrt();
    let magnitude = parameters.or("attention_factor", POSITIVE, magnitude)?;
    let rope = Rope { magnitude, ..frequencies.into() };
    Ok(rope.long(&divisors("short_factor")?, &divisors("long_factor")?, original_context))
}

fn yarn(fields: Fields, parameters: Fields) -> Result<Yarn> {
    let (original_context, factor) = stretch(fields, parameters)?;
    Ok(Yarn {
        factor,
        original_context,
        fast: parameters.nonzero("beta_fast")?,
        slow: parameters.nonzero("beta_slow")?,
        truncate: parameters.or("truncate", FLAG, true)?,
        magnitude: parameters.optional("attention_factor", POSITIVE)?,
        rates: parameters
            .nonzero("mscale")?
            .zip(parameters.nonzero("mscale_all_dim")?)
            .map(Into::into),
    })
}
