//! An assistant's head, which scores only the tokens of the clusters nearest to a state.

use citric_checkpoint::{Clusters, Tensor};
use citric_kernels::Isa;
use citric_pool::Team;

/// Sets `logits` to the products of `x` with those rows of `head`, and the others to minus infinity.
pub fn score(
    team: &Team,
    isa: Isa,
    Clusters { centroids, tokens, used }: &Clusters,
    head: &Tensor,
    x: &[f32],
    logits: &mut [f32],
) {
    let members = tokens.chunks_exact(tokens.len() / (centroids.len() / x.len()));
    let nearness = centroids.chunks_exact(x.len()).map(|centroid| isa.dot(centroid, x));
    let mut ranked = Vec::from_iter(nearness.zip(members));
    ranked.select_nth_unstable_by(used - 1, |a, b| b.0.total_cmp(&a.0));

    let scores = team.map(*used, |index| {
        let mut weights = vec![0.0; x.len()];
        Vec::from_iter(ranked[index].1.iter().map(|&token| {
            head.read_floats(token as usize, &mut weights);
            (token, isa.dot(&weights, x))
        }))
    });
    logits.fill(f32::NEG_INFINITY);
    scores.into_iter().flatten().for_each(|(token, score)| logits[token as usize] = score);
}
