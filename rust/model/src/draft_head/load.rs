//! Fitting a draft head to a loaded model.

use citric_checkpoint::{Checkpoint, Config, DraftHeadKind, MixerKind};
use citric_pack::{Lookup, Progress, Request};
use citric_pool::Team;

use super::{DraftHead, DraftHeadShape};
use crate::cache::Cache;
use crate::head::ExactHead;
use crate::load::placement::{self, LaidOut, Placement};
use crate::rows::Rows;
use crate::transformer::Transformer;
use crate::{Error, Model, Options};

impl Model {
    /// Loads `head`, whose config must say that it is one. No page of the cache may be in use.
    pub fn add_draft_head(
        &mut self,
        head: &Checkpoint,
        options: &Options,
        team: &Team,
        progress: &Progress,
    ) -> Result<(), Error> {
        let target = &self.transformer.config;
        let config = fit(head.config().within(self.info.context), target)?;

        // Calibration would have to run the model, and a guess needs no such care.
        let request =
            Request { precision: options.weights, isa: options.isa, cache_dir: &options.cache_dir };
        let weights = match citric_pack::find_weights(head, &request, team, progress)? {
            Lookup::Found(weights) => weights,
            Lookup::Missing(plan) => plan.round(team, progress)?.finish(team)?,
        };
        let LaidOut { mut weights, storage, unread_bytes, .. } =
            placement::lay_out(weights, head, Placement::Memory, options, team, progress)?;
        let bridge = weights.bridge.take().expect("a draft head has a bridge");
        let has_cache = config.draft_head == Some(DraftHeadKind::MultiToken);
        let mut exact = (!has_cache && bridge.clusters.is_none())
            .then(|| ExactHead::new(weights.head.clone(), &config, options, team))
            .transpose()?;
        exact.as_mut().map_or(Ok(()), |exact| exact.lay_out(team))?;

        let bytes = storage.len() - unread_bytes + exact.as_ref().map_or(0, ExactHead::bytes);
        let both =
            Config { layers: [&target.layers[..], &config.layers].concat(), ..target.clone() };
        self.state.cache = Cache::new(&both, options.isa, self.state.cache.cache_type());
        let mut transformer = Transformer::new(&config, weights, options.isa, team.threads());
        transformer.first_cached_layer = target.layers.len();
        self.draft_head = Some(DraftHead {
            shape: DraftHeadShape {
                width: target.hidden_size,
                has_cache,
                bytes_per_token: bytes as u64,
            },
            transformer,
            bridge,
            exact,
            step_states: Rows::default(),
            joined: Rows::default(),
            next_states: Rows::default(),
            logits: Rows::default(),
        });
        Ok(())
    }

    pub fn draft_head_shape(&self) -> Option<DraftHeadShape> {
        self.draft_head.as_ref().map(|head| head.shape)
    }
}

/// Checks the sizes, and points each of an assistant's layers to the target's last of its kind.
fn fit(mut head: Config, target: &Config) -> Result<Config, Error> {
    let width = match head.draft_head {
        Some(DraftHeadKind::Assistant { target_size, .. }) => target_size,
        _ => head.hidden_size,
    };
    for (what, expected, found) in [
        ("hidden size", width, target.hidden_size),
        ("vocabulary", head.vocab_size, target.vocab_size),
    ] {
        if expected != found {
            return Err(Error::OtherTarget(format!(
                "it needs a {what} of {expected}, not {found}"
            )));
        }
    }
    for layer in &mut head.layers {
        let source = target.layers.iter().rposition(|own| {
            own.mixer == MixerKind::Attention
                && own.kv_source.is_none()
                && own.window != Some(1)
                && (own.window.is_some(), own.head_dim) == (layer.window.is_some(), layer.head_dim)
                && layer.heads.is_multiple_of(own.kv_heads)
        });
        let source = source
            .ok_or_else(|| Error::OtherTarget("the two have other kinds of attention".into()))?;
        layer.window = target.layers[source].window;
        if layer.kv_source.is_some() {
            layer.kv_source = Some(source);
            layer.kv_heads = target.layers[source].kv_heads;
            // The window counts the query's own position, whose key is not yet cached.
            layer.window = layer.window.map(|window| window - 1);
        }
    }
    Ok(head)
}
