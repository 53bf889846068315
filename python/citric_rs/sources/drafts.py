"""Whether one model can draft for another."""

from citric_rs.errors import ModelError
from citric_rs.sources.source import Source

# Sizes of one family often add a few control tokens of their own, and pad their tables differently.
_MOST_DIFFERENT = 128
_SAMPLED_IDS = 4096


def check_vocabulary(target: Source, draft: Source) -> None:
    """Compares ids from all over the vocabularies, or just the sizes if there is no tokenizer."""
    sizes = [source.weights.config()["vocab_size"] for source in (target, draft)]
    (ours, _), (theirs, _) = target.read_tokenizer(), draft.read_tokenizer()
    if ours is None or theirs is None:
        is_same = sizes[0] == sizes[1]
    else:
        ids = range(0, min(sizes), max(min(sizes) // _SAMPLED_IDS, 1))
        different = sum(ours.piece(id_) != theirs.piece(id_) for id_ in ids)
        is_same = abs(sizes[0] - sizes[1]) <= _MOST_DIFFERENT and different <= len(ids) // 100
    if not is_same:
        raise ModelError(
            f"{draft.path} cannot draft for {target.path}: it has another vocabulary "
            f"({sizes[1]:,} tokens against {sizes[0]:,}); choose a smaller model of the same family"
        )
