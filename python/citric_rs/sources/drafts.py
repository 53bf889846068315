"""What drafts for a model, and whether it can."""

from citric_rs import _core
from citric_rs.errors import ModelError
from citric_rs.sources import hub
from citric_rs.sources.source import Name, Source

# Sizes of one family often add a few control tokens of their own, and pad their tables differently.
_MOST_DIFFERENT = 128
_SAMPLED_IDS = 4096


def choose(target: Source, draft: Name | None) -> _core.Checkpoint | None:
    """`draft` is the argument of `load`."""
    if draft is None or draft == "none":  # The flag needs a spelling of None.
        return None
    if draft == "auto":
        try:
            return target.weights.multi_token_head()
        except ModelError as error:
            way_out = "to run without this multi-token head, pass draft=None"
            raise ModelError(f"{target.path}: {error}; {way_out}") from None
    path = hub.resolve(draft)
    drafter = Source(path, _core.Checkpoint.open_draft(path))
    _check_vocabulary(target, drafter)
    return drafter.weights


def _check_vocabulary(target: Source, draft: Source) -> None:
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
