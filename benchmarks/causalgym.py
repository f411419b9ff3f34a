"""CausalGym: measure how much of a linguistic effect a one-dimensional patch reproduces, for each fitting method.

Usage: python benchmarks/causalgym.py --templates FILE --model EleutherAI/pythia-70m --json OUT
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from gym_data import Template
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

import claimcard as cc
from claimcard.mechanism.subspace_learning import learn_bases
from claimcard.network.inspection import vocabulary_session
from claimcard.network.operations import open_session
from claimcard.network.state_guard import evaluation_mode

METHODS = ("vanilla", "mean", "probe", "pca", "das", "random")
ARBITRARY = (" dog", " give")
BATCH = 4


class Gym:
    """One CausalGym task. Each distinct sentence is a model input, and a pair is the indices of (base, source)."""

    def __init__(self, subject, task):
        self.template = template = Template(task)
        training = template.sample(400, 42)
        pairs = training + template.sample(100, 1, avoid=training)
        sentences = {sentence: None for pair in pairs for sentence in pair.sentences}
        number = {sentence: index for index, sentence in enumerate(sentences)}
        self.texts = ["".join(sentence) for sentence in sentences]
        self.rows = np.array([[number[sentence] for sentence in pair.sentences] for pair in pairs])
        self.training, self.evaluation = np.split(np.arange(len(pairs)), [len(training)])

        def tokens(text):
            return subject.tokenizer.encode(text, add_special_tokens=False)

        # Each region's last token in each sentence, or -1 where the region is empty.
        self.ends = np.array(
            [
                [len(tokens("".join(parts[: i + 1]))) - 1 if part else -1 for i, part in enumerate(parts)]
                for parts in sentences
            ]
        )
        self.regions = [
            r for r in range(template.first, len(template.regions)) if (self.ends[self.rows, r] >= 0).all(1).any()
        ]
        self.kinds = np.array([[template.kinds.index(kind) for kind in pair.kinds] for pair in pairs])
        self.real = np.array([[tokens(answer)[0] for answer in pair.answers] for pair in pairs])
        self.arbitrary = np.array([tokens(answer)[0] for answer in ARBITRARY])[self.kinds]
        self.answers = np.union1d(self.real, self.arbitrary)
        self.subject = subject.configured(answers=self.answers.tolist())
        self.layers = [replace(site, position="all") for site in self.subject.sites(self.texts[:4])]
        self.lengths = np.array([len(tokens(text)) for text in self.texts])

    def read(self, session):
        """Cache each layer's activations at the last token of each region, as `[sentences, regions, d]`."""
        self.states = {site: torch.empty(*self.ends.shape, session.hook_point(site).width) for site in self.layers}
        for length in np.unique(self.lengths):
            rows = np.flatnonzero(self.lengths == length)
            for site, states in session.capture(self.layers, rows, pool=False).items():
                self.states[site][rows] = states[np.arange(len(rows))[:, None], self.ends[rows]]

    def usable(self, items, region):
        return items[(self.ends[self.rows[items], region] >= 0).all(1)]

    def step(self, site, region, items, direction=None):
        """Return the source's activation minus the base's, each at its own token, projected on `direction` if given."""
        base, source = self.rows[items].T
        change = self.states[site][source, region] - self.states[site][base, region]
        return change if direction is None else change @ direction @ direction.T

    def fit(self, method, site, region, rng):
        items = self.usable(self.training, region)
        states, kinds = self.states[site][self.rows[items, 0], region].double().numpy(), self.kinds[items, 0]
        if method == "mean":
            direction = states[kinds == 1].mean(0) - states[kinds == 0].mean(0)
        elif method == "probe":
            direction = LogisticRegression(C=1e-3, max_iter=1000).fit(states, kinds).coef_[0]
        else:
            direction = (
                PCA(1, random_state=0).fit(states).components_[0]
                if method == "pca"
                else rng.normal(size=states.shape[1])
            )
        return torch.tensor(direction / (np.linalg.norm(direction) or 1), dtype=torch.float32)[:, None]

    def search(self, session, cells, rng):
        """Learn one direction per (site, region, answers). They are independent, but share each step's pass."""
        whole, positions = vocabulary_session(session, session.encoded.inputs), np.arange(self.lengths.max())

        def loss(subspaces, step):
            items = self.training[step * BATCH : (step + 1) * BATCH]
            base, runs = self.rows[items, 0], []
            for (site, region, _), subspace in zip(cells, subspaces, strict=True):
                where = (positions == self.ends[base, region, None]) & np.isin(items, self.usable(items, region))[
                    :, None
                ]
                runs.append((cc.Add(site, self.step(site, region, items, subspace.read), where),))
            wanted = torch.tensor(np.array([answers[items, 1] for *_, answers in cells]))
            return (
                torch.nn.functional.cross_entropy(
                    whole.run(runs, base).flatten(0, 1), wanted.flatten(), reduction="sum"
                )
                / BATCH
            )

        shapes = [(session.hook_point(site).width, 1) for site, *_ in cells]
        with evaluation_mode(self.subject.module, grad=True):
            return [found.read for found in learn_bases(shapes, loss, len(self.training) // BATCH, rng)]

    def gaps(self, scores, items, answers):
        """Return the logit of the base's answer minus that of the source's."""
        base, source = np.searchsorted(self.answers, answers[items]).T
        return (scores[..., range(len(items)), base] - scores[..., range(len(items)), source]).numpy()

    def odds(self, session, region, edits):
        """Return the mean log odds ratio of each (site, direction), on the real and on the arbitrary answers."""
        items = self.usable(self.evaluation, region)
        from_end = (self.ends[:, region] - self.lengths)[self.rows[items, 0]]
        total = np.zeros((len(edits), 2))
        for position in np.unique(from_end).tolist():
            part = items[from_end == position]
            runs = [(cc.Add(replace(site, position=position), self.step(site, region, part, a)),) for site, a in edits]
            scores = session.run([(), *runs], self.rows[part, 0])
            total += np.array(
                [self.gaps(scores[0] - scores[1:], part, answers).sum(1) for answers in (self.real, self.arbitrary)]
            ).T
        return total / len(items)

    def scores(self, methods):
        """Return the accuracy, and each method's odds and selectivity in the best region, averaged over layers."""
        rng, found = np.random.default_rng(0), {method: [] for method in methods}
        with open_session(self.subject, self.texts) as session:
            self.read(session)
            unedited = session.run([()], self.rows[self.evaluation, 0])[0]
            for region in self.regions:
                directions = {
                    m: [None if m == "vanilla" else self.fit(m, site, region, rng) for site in self.layers]
                    for m in methods
                    if m != "das"
                }
                if "das" in methods:
                    for name, answers in (("das", self.real), ("control", self.arbitrary)):
                        directions[name] = self.search(session, [(site, region, answers) for site in self.layers], rng)
                edits = [edit for each in directions.values() for edit in zip(self.layers, each, strict=True)]
                odds = dict(
                    zip(directions, self.odds(session, region, edits).reshape(len(directions), -1, 2), strict=True)
                )
                for method in methods:
                    real, control = odds[method][:, 0], odds["control" if method == "das" else method][:, 1]
                    found[method].append([real, real - control])
        best = {method: np.max(values, axis=0).mean(1).tolist() for method, values in found.items()}
        accuracy = float((self.gaps(unedited, self.evaluation, self.real) > 0).mean())
        return accuracy, {
            method: {"odds": odds, "selectivity": selectivity} for method, (odds, selectivity) in best.items()
        }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--templates", type=Path, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--task", action="append", help="Repeat it. Default: all.")
    parser.add_argument("--method", action="append", choices=METHODS, help="Repeat it. Default: all.")
    parser.add_argument("--json", type=Path, required=True)
    given = parser.parse_args(arguments)
    tasks, methods = json.loads(given.templates.read_bytes()), list(dict.fromkeys(given.method or METHODS))
    if unknown := [name for name in given.task or () if name not in tasks]:
        parser.error(f"no task {unknown[0]!r}; there are: {', '.join(tasks)}")
    subject, results, accuracies = cc.Subject.load(given.model), {}, []

    def show(name, accuracy, rows):
        means = {m: np.mean([list(row[m].values()) for row in rows], axis=0) for m in methods}
        print(
            f"{name:28} accuracy {accuracy:.3f}",
            *(f"{m} {a:.2f}/{b:.2f}" for m, (a, b) in means.items()),
            sep="  ",
            flush=True,
        )

    for name in given.task or tasks:
        accuracy, results[name] = Gym(subject, tasks[name]).scores(methods)
        accuracies.append(accuracy)
        show(name, accuracy, [results[name]])
        given.json.write_text(json.dumps(results, indent=1))
    show("mean (odds/selectivity)", np.mean(accuracies), results.values())
    return np.mean(accuracies), results


if __name__ == "__main__":
    main()
