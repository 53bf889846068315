use super::suffix::SuffixIndex;
use super::*;
use crate::sampling::{Noise, mix};

fn leaders(tokens: &[u32]) -> Vec<Candidate> {
    tokens.iter().map(|&token| Candidate { token, logit: 0.0 }).collect()
}

#[test]
fn the_longest_match_beats_the_latest() {
    let history = [1, 2, 3, 4, 5, 6, 70, 9, 4, 5, 6, 80, 1, 2, 3, 4, 5, 6];
    let guess = Guesser::default().guess(&Notes::new(history.len(), 0.0, 0), &history);
    assert_eq!(guess.unwrap().token, 70);
}

#[test]
fn the_index_finds_an_old_long_match_behind_many_short_ones() {
    let passage: Vec<u32> = (100..120).collect();
    let short_matches = (0..500).flat_map(|filler| [1000 + filler, 118, 119, 9]);
    let history = [&passage[..], &[70], &Vec::from_iter(short_matches), &passage].concat();
    for indexed in [0, 10, 1000, history.len()] {
        let mut index = SuffixIndex::default();
        index.extend(&history[..indexed]);
        let found = index.matches(&history);
        assert_eq!((history[found[0].next], found[0].length), (70, 20));
        assert_eq!((found[1].next, found[1].length), (history.len() - 21, 2));
        assert!(index.contains(&history, 70) && !index.contains(&history, 71));
    }
}

#[test]
fn recycled_leaders_serve_where_nothing_matches() {
    let (mut drafter, notes) = (Guesser::default(), Notes::new(2, 0.0, 0));
    assert!(drafter.guess(&notes, &[8, 5]).is_none());
    drafter.learn(&mut Notes::new(2, 0.0, 0), &[3, 5], 42, &leaders(&[42]));
    assert_eq!(drafter.guess(&notes, &[8, 5]).unwrap().token, 42);
}

#[test]
fn the_row_after_a_rejected_token_suggests_what_follows_the_true_one() {
    let (mut drafter, mut notes) = (Guesser::default(), Notes::new(1, 0.0, 0));
    drafter.salvage(&mut notes, &[1, 20], &leaders(&[42]), true);
    assert_eq!(drafter.guess(&notes, &[1, 21]).unwrap().token, 42);
    assert!(drafter.guess(&notes, &[1, 21, 22]).is_none());
}

#[test]
fn a_sampled_guess_follows_the_noise_of_the_draw() {
    let mut drafter = Guesser::default();
    drafter.salvage(&mut Notes::new(1, 0.0, 0), &[5], &leaders(&[10, 11]), false);
    for seed in 0..50 {
        let noise = Noise::new(seed, 1);
        let drawn = if noise.gumbel(10) > noise.gumbel(11) { 10 } else { 11 };
        assert_eq!(drafter.guess(&Notes::new(1, 1.0, seed), &[5]).unwrap().token, drawn);
    }
}

#[test]
fn chances_come_to_match_the_hits() {
    // Uniform noise over eight tokens: any guess is right one time in eight.
    let text: Vec<u32> = (0..3000).map(|position| (mix(position) % 8) as u32).collect();
    let (mut drafter, mut notes) = (Guesser::default(), Notes::new(1, 0.0, 0));
    let mut late_chances = 0.0;
    for end in 1..text.len() {
        if end >= 2000 {
            late_chances += drafter.guess(&notes, &text[..end]).unwrap().chance;
        }
        drafter.learn(&mut notes, &text[..end], text[end], &leaders(&text[end..=end]));
    }
    assert!((0.1..0.2).contains(&(late_chances / 1000.0)), "{late_chances}");
}
