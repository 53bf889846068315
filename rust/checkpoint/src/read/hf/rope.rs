//! RoPE's parameters, which configs spell in an older and a newer way.

use crate::model::family::Family;
use crate::model::rope::{self, Llama3Scaling, Rope, Yarn};
use crate::read::config::rope_dims;
use crate::read::fields::{FLAG, Fields, POSITIONS, POSITIVE, TEXT, bad_key};
use crate::{Error, Metadata, Result};

/// For a layer with a window if `local`.
pub fn read(fields: Fields, family: &Family, local: bool, head_dim: usize) -> Result<Rope> {
    let own_rope = local && family.windows.period().is_some();
    let kind = if local { "sliding_attention" } else { "full_attention" };
    let saved = match fields.object("rope_parameters")? {
        Some(all) if family.windows.period().is_some() => all.object(kind)?,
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
    let rope_type =
        parameters.or("rope_type", TEXT, parameters.or("type", TEXT, "default".into())?)?;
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
            let original_context = number("original_max_position_embeddings")?;
            rope::llama3_scaling(
                &mut frequencies,
                Llama3Scaling { factor, low, high, original_context },
            );
        }
        "yarn" => return Ok(yarn(fields, parameters)?.rope(theta, dims)),
        "proportional" => {
            frequencies.iter_mut().skip(turning / 2).for_each(|frequency| *frequency = 0.0);
            rope::linear_scaling(&mut frequencies, parameters.or("factor", POSITIVE, 1.0)?);
        }
        _ => {
            let way_out = "the supported ones are default, linear, llama3, yarn and proportional";
            return Err(Error::unsupported(format!("the RoPE type `{rope_type}`"), way_out));
        }
    }
    Ok(frequencies.into())
}

fn yarn(fields: Fields, parameters: Fields) -> Result<Yarn> {
    let (key, context) = (
        "original_max_position_embeddings",
        fields.required("max_position_embeddings", POSITIONS)?,
    );
    let original_context = fields.or(key, POSITIONS, parameters.or(key, POSITIONS, context)?)?;
    Ok(Yarn {
        factor: parameters.or("factor", POSITIVE, context as f32 / original_context as f32)?,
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
