//! What the names of a file's tensors reveal.

use crate::read::source::Entries;

pub fn is_citric(entries: &Entries) -> bool {
    entries.keys().any(|name| name.ends_with("_proj.scale"))
}

/// Whether a tensor serves images or sound, or is a table that the config gives anyway.
pub fn is_unused(name: &str) -> bool {
    const PREFIXES: [&str; 7] = [
        "visual.",
        "vision_tower.",
        "vision_embedder.",
        "audio_tower.",
        "multi_modal_projector.",
        "embed_vision.",
        "embed_audio.",
    ];
    let part = name.strip_prefix("model.").unwrap_or(name);
    PREFIXES.iter().any(|prefix| part.starts_with(prefix)) || name.ends_with("rotary_emb.inv_freq")
}

/// What goes before the text model's names, and the head's name.
pub fn prefix_and_head(entries: &Entries) -> (&'static str, &'static str) {
    let nested =
        [("model.language_model.", "lm_head"), ("language_model.model.", "language_model.lm_head")];
    let is_used = |prefix: &str| entries.keys().any(|name| name.starts_with(prefix));
    // A model that was saved without its head has no prefix.
    let plain = if is_used("layers.") { "" } else { "model." };
    nested.into_iter().find(|(prefix, _)| is_used(prefix)).unwrap_or((plain, "lm_head"))
}
