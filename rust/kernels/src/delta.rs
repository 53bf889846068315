//! The gated delta rule: the recurrence of one value head in a DeltaNet layer.
//!
//! ```text
//! S = γ S;   u = β (v - Sᵀk);   S += k uᵀ;   o = Sᵀq
//! ```
//!
//! A token makes one sweep over `S`. That applies the *update* `(γ, k, u)` of the token before, and
//! reads `Sᵀk` and `Sᵀq`, from which its own `u` and `o` follow. Columns do not meet, so a *band* of
//! them takes all of a step's tokens while it is in the L1 cache.
//!
//! An update cannot be taken back. So those of a step's last tokens stay *pending* beside `S`, until
//! the next step says how many of them were accepted.

use crate::elementwise::dot;
use crate::simd::{MAX_LANES, Simd};
use crate::{Floats, Isa};

/// The most updates that can be pending: a token and its draft.
pub const MAX_PENDING: usize = 8;

/// Vectors across a band.
const BAND: usize = 2;

/// The sizes of a head. Its state is `S` band by band, then [`MAX_PENDING`] updates.
#[derive(Clone, Copy, Debug)]
pub struct DeltaHead {
    pub isa: Isa,
    pub key_dim: usize,
    pub value_dim: usize,
}

/// What a token does to one value head.
#[derive(Clone, Copy, Debug)]
pub struct Gates {
    /// `γ`
    pub decay: f32,
    /// `β`
    pub strength: f32,
}

/// Consecutive tokens of a sequence, as one value head sees them.
pub struct Tokens<'a> {
    /// `[tokens, key_dim]`
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub gates: &'a [Gates],
    /// `[tokens, row_len]`. Each value is replaced by its token's output.
    pub values: &'a mut [f32],
    /// How many of the updates that the state has pending come before these tokens.
    pub accepted: usize,
    /// How many of the last tokens leave their updates pending. At least one does.
    pub pending: usize,
}

/// `S = decay * S + key changeᵀ`, within one band.
#[derive(Clone, Copy)]
struct Update<'a, S: Simd> {
    decay: f32,
    key: &'a [f32],
    change: [S::F; BAND],
}

impl DeltaHead {
    /// The floats of a value, padded to whole bands.
    pub fn row_len(self) -> usize {
        self.value_dim.next_multiple_of(BAND * MAX_LANES)
    }

    /// The floats of a state. All zeros is the state before the first token.
    pub fn state_len(self) -> usize {
        self.key_dim * self.row_len() + MAX_PENDING * self.update_len()
    }

    /// A pending update lies as `u`, `k`, `γ`.
    fn update_len(self) -> usize {
        self.row_len() + (self.key_dim + 1).next_multiple_of(MAX_LANES)
    }

    /// Takes the state through `tokens`. No bit depends on how a sequence is cut into calls.
    pub fn advance(self, state: &mut [f32], mut tokens: Tokens, scratch: &mut Floats) {
        let (count, Self { key_dim, .. }) = (tokens.gates.len(), self);
        assert!(state.len() == self.state_len() && tokens.values.len() == count * self.row_len());
        assert!(tokens.keys.len() == count * key_dim && tokens.queries.len() == count * key_dim);
        assert!(tokens.accepted <= MAX_PENDING);
        assert!((1..=count.min(MAX_PENDING)).contains(&tokens.pending));

        let (matrix, updates) = state.split_at_mut(key_dim * self.row_len());
        let (stored, step) = (&mut *updates, &mut tokens);
        dispatch!(self.isa, |s| self.advance_bands(s, matrix, stored, step, scratch));

        let updates = updates.chunks_exact_mut(self.update_len());
        for (token, update) in (count - tokens.pending..count).zip(updates) {
            let (key, decay) = update[self.row_len()..].split_at_mut(key_dim);
            key.copy_from_slice(&tokens.keys[token * key_dim..][..key_dim]);
            decay[0] = tokens.gates[token].decay;
        }
    }

    #[inline(always)]
    fn advance_bands<S: Simd>(
        self,
        s: S,
        matrix: &mut [f32],
        updates: &mut [f32],
        Tokens { queries, keys, gates, values, accepted, pending }: &mut Tokens,
        scratch: &mut Floats,
    ) {
        let (key_dim, row_len, width) = (self.key_dim, self.row_len(), BAND * S::LANES);
        let (first_pending, scratch) = (gates.len() - *pending, scratch.resize(key_dim * width));
        let bands = matrix.chunks_exact_mut(key_dim * width);
        for (col, mut band) in (0..self.value_dim).step_by(width).zip(bands) {
            let mut spare = &mut *scratch;
            let mut last =
                Update { decay: 1.0, key: &keys[..key_dim], change: [s.splat(0.0); BAND] };
            for (index, stored) in
                updates.chunks_exact(self.update_len()).take(*accepted).enumerate()
            {
                if index > 0 {
                    sweep(s, band, last, last.key, last.key);
                }
                let (key, decay) = stored[row_len..].split_at(key_dim);
                last = Update { decay: decay[0], key, change: read_band(s, &stored[col..]) };
            }

            let mut changes = [[s.splat(0.0); BAND]; MAX_PENDING];
            for (token, &Gates { decay, strength }) in gates.iter().enumerate() {
                // A draft needs the pending updates before it, so it works on a copy.
                if token == first_pending + 1 {
                    spare.copy_from_slice(band);
                    std::mem::swap(&mut band, &mut spare);
                }
                let key = &keys[token * key_dim..][..key_dim];
                let query = &queries[token * key_dim..][..key_dim];
                let [by_key, by_query] = sweep(s, band, last, key, query);
                let overlap = s.splat(dot(s, key, query));

                let value = &mut values[token * row_len + col..][..width];
                let mut change = read_band(s, value);
                for i in 0..BAND {
                    let error = s.mul_add(by_key[i], s.splat(-decay), change[i]);
                    change[i] = s.mul(error, s.splat(strength));
                    let output = s.mul_add(change[i], overlap, s.mul(by_query[i], s.splat(decay)));
                    s.write(&mut value[i * S::LANES..], output);
                }
                changes[token.saturating_sub(first_pending)] = change;
                last = Update { decay, key, change };
            }
            for (stored, change) in
                updates.chunks_exact_mut(self.update_len()).zip(&changes[..*pending])
            {
                for i in 0..BAND {
                    s.write(&mut stored[col + i * S::LANES..], change[i]);
                }
            }
        }
    }
}

#[inline(always)]
fn read_band<S: Simd>(s: S, row: &[f32]) -> [S::F; BAND] {
    [s.read(row), s.read(&row[S::LANES..])]
}

/// Applies `update` to a band, and returns the new band's products with `key` and `query`.
#[inline(always)]
fn sweep<S: Simd>(
    s: S,
    band: &mut [f32],
    update: Update<S>,
    key: &[f32],
    query: &[f32],
) -> [[S::F; BAND]; 2] {
    let (decay, mut sums) = (s.splat(update.decay), [[s.splat(0.0); BAND]; 2]);
    let rows = band.chunks_exact_mut(BAND * S::LANES).zip(update.key);
    for ((row, &earlier_key), (&key, &query)) in rows.zip(key.iter().zip(query)) {
        for i in 0..BAND {
            let vector = &mut row[i * S::LANES..][..S::LANES];
            if (i * S::LANES).is_multiple_of(MAX_LANES) {
                s.prefetch_weights(vector.as_ptr().cast::<u8>().wrapping_add(S::READ_AHEAD));
            }
            let decayed = s.mul(s.read(vector), decay);
            let entry = s.mul_add(update.change[i], s.splat(earlier_key), decayed);
            s.write(vector, entry);
            sums[0][i] = s.mul_add(entry, s.splat(key), sums[0][i]);
            sums[1][i] = s.mul_add(entry, s.splat(query), sums[1][i]);
        }
    }
    sums
}
