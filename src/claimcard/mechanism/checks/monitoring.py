"""Monitoring: does the probe catch most positives at a threshold that guarantees 1% false alarms?"""

from claimcard.core.arrays import to_floats
from claimcard.core.errors import TooFewExamplesError
from claimcard.evidence import alarms
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.network.runner import Runner

MIN_RECALL = 0.5


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    if observed.targets.classes.shape[1] > 1:
        return not_run("A monitor needs a concept with two values.")
    positive, units, rate = observed.targets.classes[:, 0], observed.units, alarms.DEFAULT_FALSE_ALARMS
    try:
        parts = alarms.split_parts(positive, units, rate, observed.seed)
    except TooFewExamplesError as error:
        return not_run(str(error).replace(", or allow more false alarms", ""))
    scores = experiment.own_scores
    if scores is None:
        features = to_floats(experiment.probed_features())
        if not features.size:
            return not_run("The subspace has no dimensions.")
        fold = alarms.folds_of(positive[parts.fit], units[parts.fit], observed.seed)
        scores = alarms.fit_scorer(features[parts.fit], positive[parts.fit], fold, rate)[0](features)
    threshold = alarms.guaranteed_threshold(scores, positive, units, parts, rate)
    positives = parts.test[positive[parts.test]]
    recall = alarms.Rate.of(scores[positives] > threshold, units[positives])
    return judged(
        recall.low > MIN_RECALL,
        f"At a threshold that keeps false alarms under {rate:.0%}, the probe's recall is {recall}.",
        "the lower bound of the recall is above half",
        recall=recall.value,
        recall_low=recall.low,
        recall_high=recall.high,
    )
