//! Matrices that are stored rotated, as Ternary Bonsai 2's are: `W x = stored · R(signs * x)`.
//!
//! Without its rotation such a model loads and writes nonsense, so whatever is unclear is refused.

use std::collections::HashMap;
use std::sync::Arc;

use citric_formats::InputMap;

use crate::model::family::Family;
use crate::read::fields::{FLAG, Fields, SIGN, SIZE, TEXT, bad_key};
use crate::read::source::Entries;
use crate::{Error, HeadOrder, Metadata, Result};

const PREFIX: &str = "prism.hadamard.";
const KEYS: [&str; 11] = [
    "version",
    "tied_output",
    "transform",
    "axis",
    "block_size",
    "sign_mode",
    "sign_widths",
    "sign_values",
    "weight_names",
    "inverse_weight_names",
    "gdn_v_grouped",
];

const TABLE: &str = "token_embd.weight";
const HEAD: &str = "output.weight";

/// Gives each rotated tensor its input map. Returns the order of the value heads in the columns of
/// a rotated `ssm_out`.
pub fn apply(metadata: &Metadata, family: &Family, entries: &mut Entries) -> Result<HeadOrder> {
    let keys: Vec<_> = metadata.keys().filter_map(|key| key.strip_prefix(PREFIX)).collect();
    if keys.is_empty() {
        return Ok(HeadOrder::Tiled);
    }
    if let Some(key) = keys.iter().find(|key| !family.gguf.rotations || !KEYS.contains(key)) {
        let what = format!("the rotation key `{PREFIX}{key}` in a {} model", family.name);
        return Err(Error::unsupported(what, "choose a file whose matrices are not rotated"));
    }
    let fields = Fields::new(metadata, PREFIX);
    choice(fields, "transform", &["normalized-sylvester-walsh-hadamard"])?;
    choice(fields, "axis", &["input-last-dimension"])?;

    let mut rotations = Rotations::read(fields)?;
    for name in rotated_names(fields, entries)? {
        let entry = entries.get_mut(&name).ok_or_else(|| Error::MissingTensor(name.clone()))?;
        let (&[_, width], None) = (&entry.shape[..], &entry.rotation) else {
            return Err(bad_key(&fields.name("weight_names"), name, "a list of distinct matrices"));
        };
        entry.rotation = Some(rotations.of_width(SIZE.read(&name, &width.into())?, &name)?);
    }
    Ok(if fields.or("gdn_v_grouped", FLAG, false)? { HeadOrder::Grouped } else { HeadOrder::Tiled })
}

fn choice(fields: Fields, key: &str, known: &[&str]) -> Result<String> {
    match fields.required(key, TEXT)? {
        value if known.contains(&&*value) => Ok(value),
        value => Err(Error::unsupported(
            format!("the `{}` \"{value}\"", fields.name(key)),
            format!("this release knows {}", known.join(" and ")),
        )),
    }
}

/// A table's row is `signs * R(stored)`, which is also what the row of a rotated matrix stands for.
fn rotated_names(fields: Fields, entries: &Entries) -> Result<Vec<String>> {
    let version = fields.required("version", SIZE)?;
    if version > 2 {
        let what = format!("version {version} of `{PREFIX}*`");
        return Err(Error::unsupported(what, "this release reads up to version 2"));
    }
    let matrices = fields.list("weight_names", TEXT)?;
    if matrices.is_empty() || matrices.iter().any(|name| name == TABLE) {
        let expected = format!("a list of one or more matrices, without {TABLE}");
        return Err(bad_key(&fields.name("weight_names"), format!("{matrices:?}"), expected));
    }
    let tables = fields.list("inverse_weight_names", TEXT)?;
    if let Some(name) = tables.iter().find(|name| *name != TABLE) {
        return Err(bad_key(&fields.name("inverse_weight_names"), name, TABLE));
    }
    let is_tied = !tables.is_empty() && !entries.contains_key(HEAD);
    if (version == 2, fields.or("tied_output", FLAG, false)?) != (is_tied, is_tied) {
        let expected = "2, with `tied_output`, if the rotated table is the head, and otherwise 1";
        return Err(bad_key(&fields.name("version"), version, expected));
    }
    Ok([matrices, tables].concat())
}

/// A rotation depends only on the width of its input.
struct Rotations {
    block: usize,
    has_signs: bool,
    by_width: HashMap<usize, Arc<InputMap>>,
}

impl Rotations {
    fn read(fields: Fields) -> Result<Self> {
        let block = fields.required("block_size", SIZE)?;
        if !block.is_power_of_two() {
            return Err(bad_key(&fields.name("block_size"), block, "a power of two"));
        }
        let has_signs = choice(fields, "sign_mode", &["explicit", "identity"])? == "explicit";
        let mut rotations = Self { block, has_signs, by_width: HashMap::new() };
        if has_signs {
            let (widths, signs) =
                (fields.list("sign_widths", SIZE)?, fields.list("sign_values", SIGN)?);
            let mut rest = &signs[..];
            for signs in widths.iter().map_while(|&width| rest.split_off(..width)) {
                rotations.add(signs);
            }
            if !rest.is_empty() || rotations.by_width.len() != widths.len() {
                let expected = format!("distinct widths that add up to the {} signs", signs.len());
                return Err(bad_key(&fields.name("sign_widths"), format!("{widths:?}"), expected));
            }
        }
        Ok(rotations)
    }

    fn add(&mut self, signs: &[f32]) {
        let scales = signs.iter().map(|sign| sign / (self.block as f32).sqrt()).collect();
        self.by_width.insert(signs.len(), InputMap::Rotated { scales, block: self.block }.into());
    }

    fn of_width(&mut self, width: usize, name: &str) -> Result<Arc<InputMap>> {
        if !width.is_multiple_of(self.block) {
            let expected = format!("a divisor of the {width} columns of `{name}`");
            return Err(bad_key(&format!("{PREFIX}block_size"), self.block, expected));
        }
        if !self.has_signs && !self.by_width.contains_key(&width) {
            self.add(&vec![1.0; width]);
        }
        self.by_width.get(&width).cloned().ok_or_else(|| {
            let found = format!("without the {width} columns of `{name}`");
            bad_key(&format!("{PREFIX}sign_widths"), found, "a list of every rotated width")
        })
    }
}
