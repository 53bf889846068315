//! The multi-token head that a model's files may hold beside it.

use super::fused;
use super::source::Entries;
use crate::model::layout::Layout;
use crate::{Config, DraftHeadKind, MixerKind, Result};

/// What the readers put before the names of its tensors, whose one layer they number 0.
pub const PREFIX: &str = "mtp.";

/// Its tensors, config and layout, as if it were a model of one layer.
#[derive(Clone, Debug)]
pub struct MultiTokenHead {
    pub entries: Entries,
    pub config: Config,
    pub layout: Layout,
}

impl MultiTokenHead {
    /// Takes the head's tensors out of a model's. Configs announce it even where it was dropped.
    pub fn take(entries: &mut Entries, config: &Config, layout: &Layout) -> Result<Option<Self>> {
        let mut own: Entries = entries.extract_if(.., |name, _| name.starts_with(PREFIX)).collect();
        let Layout { names, prefix, .. } = layout;
        let has = |stem| own.keys().any(|name| name[PREFIX.len()..].starts_with(stem));
        let is_whole = has(names.layers) && has(names.bridge.input);
        let like = config.layers.iter().rfind(|it| it.mixer == MixerKind::Attention);
        let like = like.filter(|it| is_whole && it.window.is_none() && it.kv_source.is_none());
        let table = entries.get(&format!("{prefix}{}.weight", names.embedding));
        let (Some(&like), Some(table)) = (like, table) else { return Ok(None) };

        own.insert(format!("{PREFIX}{}.weight", names.embedding), table.clone());
        let draft_head = Some(DraftHeadKind::MultiToken);
        let config = Config { layers: vec![like], draft_head, ..config.clone() };
        let layout = Layout { prefix: PREFIX, tied: true, ..layout.clone() };
        fused::split(&mut own, &config, &layout)?;
        Ok(Some(Self { entries: own, config, layout }))
    }
}
