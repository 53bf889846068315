//! Guessing the next tokens, so that one step can verify several. Guesses only ever affect speed.

mod cost;
mod drafter;
mod lookup;
mod model;

pub(crate) use cost::CostModel;
pub(crate) use drafter::{Advance, Drafter, Stream, Verified, Wanted};
pub(crate) use lookup::LookupDrafter;
pub(crate) use model::{DRAFT_SHORTLIST, HeadRunner, ModelDrafter, ModelRunner};
