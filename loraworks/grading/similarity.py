"""The `text_similarity` grader's metrics, from RapidFuzz and NLTK. Each goes from 0 to 1."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from rapidfuzz import fuzz
from rapidfuzz.distance import LCSseq

from loraworks.grading.samples import Grade
from loraworks.spec.graders import TextSimilarityGrader

Words = Sequence[str]

# Chinese, Japanese and Thai have no spaces between words, so each character counts as one.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


def _words(text: str) -> list[str]:
    """Split a text into runs of letters, digits and their marks, in lower case."""
    spaced = _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFC", text).casefold())
    runs = groupby(spaced, key=lambda character: unicodedata.category(character)[0] in "LMN")
    return ["".join(run) for is_word, run in runs if is_word]


def _rouge_n(n: int, given: Words, reference: Words) -> float:
    ours, theirs = (Counter(zip(*(w[i:] for i in range(n)), strict=False)) for w in (given, reference))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def _rouge_l(given: Words, reference: Words) -> float:
    return 2 * LCSseq.similarity(given, reference) / (len(given) + len(reference))


class _NoSynonyms:
    """Stands in for WordNet, which NLTK would have to download."""

    def synsets(self, word: str) -> tuple[()]:
        return ()


def _word_metric(name: str) -> Callable[[Words, Words], float]:
    if name.startswith("rouge"):
        return _rouge_l if name == "rouge_l" else partial(_rouge_n, int(name[-1]))
    from nltk.translate import bleu_score, gleu_score  # the import takes seconds
    from nltk.translate.meteor_score import single_meteor_score

    def bleu(given: Words, reference: Words) -> float:
        orders = min(4, len(given))  # without these two, a short answer would always get 0
        smoothing = bleu_score.SmoothingFunction().method3
        return bleu_score.sentence_bleu([reference], given, (1 / orders,) * orders, smoothing)

    return {
        "bleu": bleu,
        "gleu": lambda given, reference: gleu_score.sentence_gleu([reference], given),
        "meteor": lambda given, reference: single_meteor_score(reference, given, wordnet=_NoSynonyms()),
    }[name]


def similarity_scorer(grader: TextSimilarityGrader) -> Callable[[str, str], Grade]:
    if grader.evaluation_metric == "fuzzy_match":
        return lambda text, reference: Grade(fuzz.ratio(text, reference) / 100)
    metric = _word_metric(grader.evaluation_metric)

    def score(text: str, reference: str) -> Grade:
        given, expected = _words(text), _words(reference)
        return Grade(float(metric(given, expected)) if given and expected else 0.0)

    return score
