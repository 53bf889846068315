//! The tensors that join a draft head to its target.

use super::binder::Binder;
use crate::model::layout::Layout;
use crate::read::checks::finite_values;
use crate::read::source::Entry;
use crate::{Bridge, Clusters, ClustersConfig, DraftHeadKind, Error, Result, Tensor};

const CENTROIDS: &str = "masked_embedding.centroids.weight";
const ORDERING: &str = "masked_embedding.token_ordering";

impl Binder<'_> {
    pub fn bridge(&mut self, kind: DraftHeadKind) -> Result<Bridge<Tensor>> {
        let (Layout { names, prefix, .. }, hidden) = (self.layout, self.config.hidden_size);
        let (names, name) = (names.bridge, |name: &str| format!("{prefix}{name}"));
        Ok(match kind {
            DraftHeadKind::MultiToken => Bridge {
                embedding_norm: Some(self.norm(&name(names.embedding_norm), hidden)?),
                state_norm: Some(self.norm(&name(names.state_norm), hidden)?),
                input: self.linear(&name(names.input), [hidden, 2 * hidden], false, None)?,
                output: None,
                clusters: None,
            },
            DraftHeadKind::Assistant { target_size: target, clusters } => Bridge {
                embedding_norm: None,
                state_norm: None,
                input: self.linear(names.assistant_input, [hidden, 2 * target], false, None)?,
                output: Some(self.linear(names.assistant_output, [target, hidden], false, None)?),
                clusters: clusters.map(|sizes| self.clusters(sizes)).transpose()?,
            },
        })
    }

    fn clusters(&mut self, ClustersConfig { count, used }: ClustersConfig) -> Result<Clusters> {
        let (vocab, hidden) = (self.config.vocab_size, self.config.hidden_size);
        let centroids = finite_values(&self.tensor(CENTROIDS, &[count, hidden])?)?;
        let Entry { encoding, shape, bytes, .. } = self.take(ORDERING)?;
        let (ids, _) = bytes.as_chunks();
        if encoding != Err("I64".into()) || ids.len() != vocab {
            return Err(Error::Shape {
                name: ORDERING.into(),
                found: shape,
                expected: vec![vocab],
            });
        }
        let token = |&id| match u64::from_le_bytes(id) {
            id if id < vocab as u64 => Ok(id as u32),
            _ => {
                Err(Error::BadValues { name: ORDERING.into(), found: "an id past the vocabulary" })
            }
        };
        Ok(Clusters { centroids, tokens: ids.iter().map(token).collect::<Result<_>>()?, used })
    }
}
