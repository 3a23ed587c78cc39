"""What a metric's name implies: which direction is better, and whether it is a misspelling."""

from __future__ import annotations

import difflib
import re

from numflow.errors import InvalidArgumentError

_WORDS = {
    "min": "loss losses error errors err cost mse rmse mae mape msle rmsle nll logloss crossentropy"
    " xent perplexity ppl wer cer brier",
    "max": "accuracy acc auc auroc auprc aucpr f1 precision recall sensitivity specificity r2 iou"
    " miou dice bleu rouge ndcg mrr mcc psnr ssim reward",
}
_MODES = {word: mode for mode, words in _WORDS.items() for word in words.split()}
_HELD_OUT = {"val", "valid", "validation", "eval", "test", "dev", "held"}
# Words that may follow the deciding word, as in `error_rate`, `accuracy/test` and `recall_at_10`.
_NEUTRAL = re.compile(
    "|".join(_HELD_OUT) + r"|train|training|out|score|rate|mean|avg|average|macro|micro|weighted"
    r"|total|epoch|ema|at|k|top\d*|\d+"
)
_REVERSING = {"neg", "negative", "negated", "minus", "inv", "inverse", "non", "no", "not"}


def mode_for(monitor: str, mode: str | None) -> str:
    """`mode` if it is given, or else "min" or "max" by the last meaningful word of `monitor`."""
    if mode not in ("min", "max", None):
        raise InvalidArgumentError(f"mode must be 'min' or 'max', not {mode!r}.")
    if mode:
        return mode
    words = _words(monitor)
    last = next((word for word in reversed(words) if not _NEUTRAL.fullmatch(word)), "")
    found = _MODES.get(last) or _MODES.get(last.rstrip("0123456789"))
    if found and _REVERSING.isdisjoint(words) and not re.match(r"1?\s*-|1\s*/", monitor):
        return found
    near = [] if found else difflib.get_close_matches(last, _MODES, 1, cutoff=0.85)
    raise InvalidArgumentError(
        f"The name {monitor!r} does not say whether lower or higher is better. "
        + "".join(f"Did you mean {monitor.replace(last, x)!r}? " for x in near if last in monitor)
        + "Pass mode='min' or mode='max', or the name of a well-known metric."
    )


def is_held_out(name: str) -> bool:
    """Whether `name` says that it was measured on held-out data, as `val_loss` does."""
    return not _HELD_OUT.isdisjoint(_words(name))


def _words(name: str) -> list[str]:
    """Splits a name in snake case or camel case into lowercase words."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W_]+", re.sub(r"cross[\W_]entropy", "crossentropy", spaced))


def is_misspelling(name: str, reported: str) -> bool:
    """Whether `name` is most likely `reported`, misspelt or cut short. `top5` is not `top1`."""
    a, b = sorted((name.lower(), reported.lower()), key=len)
    if re.findall(r"\d+", a) != re.findall(r"\d+", b):
        return False
    is_cut_short = len(a) >= 3 and b.startswith(a) and b[len(a) :].isalpha()
    has_same_letters = sorted(filter(str.isalnum, a)) == sorted(filter(str.isalnum, b))
    lacks_a_letter = len(b) == len(a) + 1 and difflib.SequenceMatcher(None, a, b).ratio() > 0.85
    return is_cut_short or has_same_letters or lacks_a_letter
