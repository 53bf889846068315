//! The passes over a whole row of bounds: vectorised, and in parallel parts.

use crate::backend::{Candidate, Isa};
use crate::workers::Workers;

/// Tokens in one piece of work.
const PART: usize = 4096;
const LANES: usize = 16;

/// What tokens are ranked by.
pub(super) trait Key: Sync {
    /// It never falls as the logit rises, and is -inf where that is.
    fn key(&self, token: u32, logit: f32) -> f32;
}

/// The tokens that are not banned and whose key reaches `bar`, by rising id.
pub(super) fn list(
    isa: Isa,
    workers: Workers,
    bounds: &[f32],
    key: &impl Key,
    bar: f32,
) -> Vec<Candidate> {
    let bar = bar.max(f32::MIN);
    map_parts(
        (isa, workers),
        bounds,
        key,
        #[inline(always)]
        |first, keys| {
            let mut listed = Vec::new();
            for (first, keys) in (first..).step_by(LANES).zip(keys) {
                if keys.iter().fold(false, |any, &key| any | (key >= bar)) {
                    let mut hits =
                        (0..LANES).fold(0, |hits, i| hits | u32::from(keys[i] >= bar) << i);
                    while hits != 0 {
                        let token = first + hits.trailing_zeros();
                        listed.push(Candidate { token, logit: bounds[token as usize] });
                        hits &= hits - 1;
                    }
                }
            }
            listed
        },
    )
}

/// A key that `count` tokens reach, and seldom many more.
pub(super) fn cutoff(
    isa: Isa,
    workers: Workers,
    bounds: &[f32],
    key: &impl Key,
    count: usize,
) -> f32 {
    // Few of the best tokens share a group, so the groups' peaks stand for them.
    let group = 1 << (bounds.len() / count.saturating_mul(8)).clamp(1, 64).ilog2();
    let mut peaks = map_parts(
        (isa, workers),
        bounds,
        key,
        #[inline(always)]
        |_, keys| {
            let mut all = Vec::with_capacity(PART / group);
            for rows in keys.chunks(group) {
                let mut peaks = [f32::NEG_INFINITY; LANES];
                for keys in rows {
                    peaks =
                        std::array::from_fn(
                            |i| if keys[i] > peaks[i] { keys[i] } else { peaks[i] },
                        );
                }
                all.extend(peaks);
            }
            all
        },
    );
    if peaks.len() < count {
        return f32::NEG_INFINITY;
    }
    *peaks.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1
}

/// Joins what `job(first token, keys)` gives for each part. The keys are padded with -inf.
fn map_parts<T: Send + Clone>(
    (isa, workers): (Isa, Workers),
    bounds: &[f32],
    key: &impl Key,
    job: impl Fn(u32, &[[f32; LANES]]) -> Vec<T> + Sync,
) -> Vec<T> {
    let part = |part: usize| {
        let (first, bounds) = ((part * PART) as u32, &bounds[part * PART..]);
        isa.vectorized(
            #[inline(always)]
            || {
                let mut keys = [f32::NEG_INFINITY; PART];
                for (index, (slot, &bound)) in keys.iter_mut().zip(bounds).enumerate() {
                    *slot = key.key(first + index as u32, bound);
                }
                job(first, &keys.as_chunks().0[..bounds.len().min(PART).div_ceil(LANES)])
            },
        )
    };
    workers.map(bounds.len().div_ceil(PART), part).concat()
}
