//! The reference for attention.

use fastrand::Rng;

use super::case::{Case, Outcome, uniform};
use crate::attention::{
    CacheType, HeadLayout, PAGE_TOKENS, Queries, SEGMENT_TOKENS, Scratch, visible,
};
use crate::{Floats, Isa};

pub fn attend(isa: Isa, cache_type: CacheType, case: Case, rng: &mut Rng) -> Outcome {
    let (head_dim, heads, position) = (case.rows + 1, rng.usize(1..=4), case.cols / 3);
    let window = rng.bool().then(|| rng.usize(1..200));
    let layout = HeadLayout { isa, cache_type, head_dim };
    let (end, state_len) = (position + case.tokens, layout.state_len());

    // Slots that are never written hold NaN, or -1 in int8.
    let mut storage = Floats::default();
    let pages: &mut [u8] = bytemuck::cast_slice_mut(
        storage.resize(end.div_ceil(PAGE_TOKENS) * layout.page_bytes() / 4),
    );
    pages.fill(u8::MAX);
    let cached: Vec<_> =
        (0..end).map(|_| [uniform(rng, head_dim, 1.0), uniform(rng, head_dim, 1.0)]).collect();
    for at in visible(position..end, window) {
        let page = &mut pages[at / PAGE_TOKENS * layout.page_bytes()..][..layout.page_bytes()];
        layout.store(page, at % PAGE_TOKENS, &cached[at][0], &cached[at][1]);
    }
    let page = |index: usize| &pages[index * layout.page_bytes()..][..layout.page_bytes()];

    // Huge scores would magnify the rounding of a smaller cache type.
    let amplitude = if case.extreme && cache_type == CacheType::F32 { 100.0 } else { 4.0 };
    let values = uniform(rng, case.tokens * heads * head_dim, amplitude / (head_dim as f32).sqrt());
    let (mut states, scratch) =
        (vec![0.0; case.tokens * heads * state_len], &mut Scratch::default());
    let queries = Queries { values: &values, heads, position, window };
    layout.attend(queries, visible(position..end, window), &page, &mut states, scratch);

    let mut outcome = Outcome::default();
    for (row, (query, state)) in values.chunks(head_dim).zip(states.chunks(state_len)).enumerate() {
        let position = position + row / heads;
        let seen = visible(position..position + 1, window);

        // The same query alone, a segment at a time, must give the same bits.
        let parts =
            (seen.start / SEGMENT_TOKENS..seen.end.div_ceil(SEGMENT_TOKENS)).map(|segment| {
                let positions = seen.start.max(segment * SEGMENT_TOKENS)
                    ..seen.end.min((segment + 1) * SEGMENT_TOKENS);
                let mut part = vec![0.0; state_len];
                layout.attend(
                    Queries { values: query, heads: 1, position, window },
                    positions,
                    &page,
                    &mut part,
                    scratch,
                );
                part
            });
        let folded = parts.reduce(|mut state, part| {
            layout.fold(&mut state, &part);
            state
        });
        let (mut together, mut alone) = (vec![0.0; head_dim], vec![0.0; head_dim]);
        let sink = (row % 2 == 1).then_some(1.5);
        layout.finish(state, sink, &mut together);
        layout.finish(&folded.expect("a query sees itself"), sink, &mut alone);
        outcome.got.extend(if together == alone { alone } else { vec![f32::NAN; head_dim] });

        let score = |[key, _]: &[Vec<f32>; 2]| {
            key.iter().zip(query).map(|(&k, &q)| f64::from(k) * f64::from(q)).sum::<f64>()
        };
        let weights: Vec<f64> =
            cached[seen.clone()].iter().map(|entry| score(entry).exp()).collect();
        let total = weights.iter().sum::<f64>() + sink.map_or(0.0, |sink| f64::from(sink).exp());
        outcome.expected.extend((0..head_dim).map(|dim| {
            let terms = cached[seen.clone()].iter().zip(&weights);
            terms.map(|([_, value], weight)| f64::from(value[dim]) * weight).sum::<f64>() / total
        }));
    }
    outcome
}
