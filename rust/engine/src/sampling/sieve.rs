//! The passes over a whole row of bounds: vectorised, and in parallel parts.

use super::workers::Workers;
use crate::backend::{Candidate, Isa};

/// Tokens in one piece of work.
const PART: usize = 4096;
const LANES: usize = 16;

/// What tokens are ranked by.
pub(super) trait Key: Copy + Sync {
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
        isa,
        workers,
        bounds,
        #[inline(always)]
        |first, bounds| {
            // A byte for each token, so that eight are passed over at once.
            let (mut reaches, mut listed) = ([0; PART], Vec::new());
            write_keys(*key, first, bounds, &mut reaches, move |key| u8::from(key >= bar));
            for (word, &bytes) in reaches.as_chunks().0.iter().enumerate() {
                let mut hits = u64::from_le_bytes(bytes);
                while hits != 0 {
                    let index = 8 * word + hits.trailing_zeros() as usize / 8;
                    listed.push(Candidate { token: first + index as u32, logit: bounds[index] });
                    hits &= hits - 1;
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
        isa,
        workers,
        bounds,
        #[inline(always)]
        |first, bounds| {
            let (mut keys, mut all) = ([f32::NEG_INFINITY; PART], Vec::with_capacity(PART / group));
            write_keys(*key, first, bounds, &mut keys, |key| key);
            for rows in keys.as_chunks::<LANES>().0[..bounds.len().div_ceil(LANES)].chunks(group) {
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

/// The key comes by value: behind a reference, its fields would be loaded again for each token.
#[inline(always)]
fn write_keys<T>(
    key: impl Key,
    first: u32,
    bounds: &[f32],
    out: &mut [T],
    convert: impl Fn(f32) -> T,
) {
    for (index, (out, &bound)) in out.iter_mut().zip(bounds).enumerate() {
        *out = convert(key.key(first + index as u32, bound));
    }
}

/// Joins what `job(first token, bounds)` gives for each part.
fn map_parts<T: Send + Clone>(
    isa: Isa,
    workers: Workers,
    bounds: &[f32],
    job: impl Fn(u32, &[f32]) -> Vec<T> + Sync,
) -> Vec<T> {
    let part = |part: usize| {
        let tokens = part * PART..bounds.len().min((part + 1) * PART);
        isa.vectorized(
            #[inline(always)]
            || job(tokens.start as u32, &bounds[tokens]),
        )
    };
    workers.map(bounds.len().div_ceil(PART), part).concat()
}
