"""The terms of the evidence, each explained where it first appears."""

import re

from markupsafe import Markup

# Each term, the pattern that finds it, and what it means.
TERMS = {
    "concept": (r"\b[Cc]oncept", "the attribute that the audit asks about"),
    "margin": (r"\b[Mm]argin", "the set limit: the smallest effect that counts as use"),
    "95% interval": (r"\binterval", "the range that the examples leave open; 19 in 20 such ranges hold the true value"),
    "at stake": (r"\b[Aa]t stake", "the cases that get a decision under either value"),
    "flip": (r"\b[Ff]lip", "a decision that changes"),
    "unit": (r"\bindependent unit|\bUnits\b", "a pair, or a group of related or nearly identical pairs, counted once"),
    "swap": (r"\bswap|Input effect", "changing the concept in the input, and nothing else; it gives the input effect"),
    "label": (r"\blabel", "the true outcome of an example, as the data gives it"),
    "confounding": (r"\b[Cc]onfound", "something else differs along with the concept, and could explain a gap"),
    "counterfactual": (r"\bcounterfactual", "the same case with only the concept changed"),
    "contrast": (r"\bcontrast", "a comparison of two values of the concept"),
    "logit": (r"\blogit", "a score before it becomes a probability; one more multiplies the odds by 2.7"),
    "σ": (r"σ", "the standard deviation of the model's output, which is how much it varies between examples"),
    "M and R": (r"\b[MR]\b", "the average change of the output, and the typical size of a change whatever its sign"),
    "placebo": (r"\bplacebo", "a change that should not matter, which shows the noise of making a pair"),
    "false positive, false negative": (r"\bFalse positive", "given the decision wrongly, and denied it wrongly"),
    "proxy": (r"\b[Pp]rox(y|ies)", "another column that stands in for the concept"),
    "site": (r"\b[Ss]ites?\b", "a place inside the model, such as one layer"),
    "state": (r"\bstates?\b", "the numbers that the model computes at a site"),
    "probe": (r"\b[Pp]robe", "a small model that tries to read the concept from a site"),
    "decodable": (r"\b[Dd]ecodable", "a probe can read it, which does not show that the model uses it"),
    "AUC": (r"\bAUC", "how well two values are told apart: 0.5 is guessing, and 1 is always"),
    "held-out": (r"\bheld.out", "kept aside while fitting, so that the test is fair"),
    "L2 penalty": (r"\bL2\b", "a brake on a probe's fit, set by trying it on parts of the data (cross-validation)"),
    "patch": (r"\b[Pp]atch", "giving one example the state of its partner, to see whether the output follows"),
    "positive control": (r"\bpositive control", "an edit that ought to move the output, to check that the test works"),
    "subspace": (r"\b[Ss]ubspace", "a few directions among a site's numbers; its rank is how many"),
    "candidate": (r"\b[Cc]andidate", "the subspace that is tested as the carrier of the effect"),
    "mean shift": (r"\bmean.shift", "the direction from one value's average state to another's"),
    "principal component": (r"\bprincipal component", "a direction in which the states vary most"),
    "controls": (r"\b[Cc]ontrols", "other subspaces, chosen without the concept, that the candidate must beat"),
    "dose": (r"\b[Dd]ose", "the size of an edit, as a multiple of a real change"),
    "mediation": (r"\b[Mm]ediat", "how much of a site's effect passes through the candidate"),
    "ladder, rung": (r"\b[Ll]adder|\brung", "steps of ever stronger evidence on the candidate, each a rung"),
    "fingerprint": (r"\bfingerprint", "a short code that changes if the data or the model's weights do"),
    "seed": (r"\bseed", "the number that sets every random choice"),
}


class Explainer:
    """Goes through a report in the order of reading, and remembers what it has explained."""

    def __init__(self) -> None:
        self._left = dict(TERMS)

    def new_terms(self, text: str) -> list[tuple[str, str]]:
        """The terms that first appear in this text, or in the explanation of one that does, with their meanings."""
        found: dict[str, str] = {}
        while names := [name for name, (pattern, _) in self._left.items() if re.search(pattern, text)]:
            meanings = {name: self._left.pop(name)[1] for name in names}
            found |= meanings
            text = " ".join(meanings.values())
        return [(name, found[name]) for name in TERMS if name in found]

    def in_markup(self, markup: str) -> list[tuple[str, str]]:
        return self.new_terms(Markup(markup.replace("<", " <")).striptags())

    def line(self, text: str) -> str | None:
        terms = self.new_terms(text)
        return "Terms. " + " ".join(f"{name}: {meaning}." for name, meaning in terms) if terms else None
