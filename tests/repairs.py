"""Models to repair, and the truth about a repaired one, from fresh data and plain counts."""

import copy

import numpy as np
import torch
from shortcuts import cnn, fashion, fit
from torch import nn

import claimcard as cc

WIDTH = 8
KINDS = ("additive", "leaky", "scaling", "only signal", "weak task")


class World:
    """Rows with a task and a concept. `kind` says how the concept enters them."""

    def __init__(self, kind, seed, classes=2):
        self.kind = kind
        self.classes = classes
        self.rng = np.random.default_rng(seed)
        self.mixing = np.linalg.qr(self.rng.normal(size=(WIDTH, WIDTH)))[0]
        self.agreement = self.rng.uniform(0.75, 0.97)

    def base(self, count):
        labels = self.rng.integers(self.classes, size=count)
        hidden = self.rng.normal(size=(count, WIDTH))
        hidden[np.arange(count), labels] += {"only signal": 0, "weak task": 0.7}.get(self.kind, 2.0)
        return hidden, labels

    def rows(self, hidden, concept):
        hidden = hidden.copy()
        hidden[:, -1] = 0.3 * hidden[:, -1] + 2 * concept - 1
        if self.kind == "leaky":
            hidden[:, -2] += 1.5 * concept * np.tanh(hidden[:, -3]) + concept
        if self.kind == "scaling":
            hidden[:, :2] *= 1 + 0.3 * concept[:, None]
        return torch.tensor(hidden @ self.mixing).float()

    def trained(self, seed):
        torch.manual_seed(seed)
        hidden, labels = self.base(3000)
        concept = np.where(self.rng.random(3000) < self.agreement, labels % 2, 1 - labels % 2)
        model = nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Linear(16, self.classes))
        return fit(model, self.rows(hidden, concept), torch.tensor(labels), 150, 0.02)

    @staticmethod
    def group_of(hidden):
        """Two groups, of 30% and 70%, which differ in an input that the task does not need."""
        return np.where(hidden[:, -4] > 0.5, "few", "many")

    def pairs(self, count, labelled=True, named=False):
        hidden, labels = self.base(count)
        concept = np.tile([0, 1], count)
        inputs = self.rows(hidden.repeat(2, axis=0), concept)
        by = {"group": self.group_of(hidden).repeat(2)} if named else None
        return cc.Examples(inputs, concept, labels.repeat(2) if labelled else None, np.arange(2 * count) // 2, by=by)

    def faults(self, original, repaired, labelled=True, named=False):
        """The conditions of a certificate that do not hold on 20,000 fresh pairs."""
        hidden, labels = self.base(20_000)
        versions = [self.rows(hidden, np.full(len(labels), value)) for value in (0, 1)]
        old, new = (answers(model, versions) for model in (original, repaired))
        faults = faults_on_pairs(old, new, labels if labelled else None, self.group_of(hidden) if named else None)
        return faults + ["guessing"] * bool(labelled and (new == labels).mean() < 1 / self.classes + 0.01)


def answers(model, versions):
    with torch.no_grad():
        return np.array([model(rows).argmax(1).numpy() for rows in versions])


def flip_rate(both):
    """The flip rate of the class for which it is highest, from the answers `[2, pairs]`."""
    return max((gets[0] != gets[1]).sum() / gets.any(0).sum() for gets in (both == each for each in np.unique(both)))


def faults_on_pairs(old, new, labels=None, groups=None):
    """Judge the answers `[2, pairs]`. Without labels, the truth is the original's answer where both members get it."""
    truth = np.broadcast_to(old[0] if labels is None else labels, old.shape)
    counted = np.broadcast_to(old[0] == old[1] if labels is None else True, old.shape)
    parts = {f"class {each}": truth == each for each in np.unique(truth)}
    parts |= {f"group {each}": groups == each for each in ([] if groups is None else np.unique(groups))}
    faults = ["decisions"] * bool(flip_rate(new) > 0.05)
    for name, rows in parts.items():
        if (rows & counted).any() and (1.0 * (old == truth) - (new == truth))[rows & counted].mean() > 0.02:
            faults.append(name)
    return faults


def marked(images, mark, cast=None):
    images = 0.8 * images.clone()
    if cast is not None:
        images = images.repeat(1, 3, 1, 1) + 0.1
        images += (2.0 * torch.as_tensor(cast) - 1).view(-1, 1, 1, 1) * torch.tensor([0.05, 0, -0.05]).view(3, 1, 1)
    images[torch.as_tensor(mark) == 1, :, :4, :4] = 1
    return images


class Clothes:
    """Fashion-MNIST with a corner mark, and perhaps a colour cast, that agree with the label."""

    def __init__(self, seed, with_cast=False):
        self.seed = seed
        self.with_cast = with_cast
        self.rng = np.random.default_rng(seed)
        order = self.rng.permutation(len(fashion()[1]))
        self.images, self.labels = fashion()[0][order], fashion()[1][order]

    def _cue(self, labels, agreement):
        return np.where(self.rng.random(len(labels)) < agreement, labels, 1 - labels)

    def trained(self, agreement, steps=750):
        torch.manual_seed(self.seed)
        labels = self.labels[:16_000]
        cast = self._cue(labels, min(agreement, 0.95)) if self.with_cast else None
        inputs = marked(self.images[:16_000], self._cue(labels, agreement), cast)
        return fit(cnn(inputs.shape[1], 28, 16), inputs, torch.tensor(labels), steps, 1e-3)

    def pairs(self, rows, of="mark"):
        rows = np.repeat(rows, 2)
        changing = np.arange(len(rows)) % 2
        other = self.rng.integers(2, size=len(rows) // 2).repeat(2)
        mark, cast = (changing, other) if of == "mark" else (other, changing)
        inputs = marked(self.images[rows], mark, cast if self.with_cast else None)
        return cc.Examples(inputs, changing, self.labels[rows], rows, name=of)

    def fresh(self, model, of="mark"):
        """The share of decisions that flip, and the worst group's accuracy."""
        pairs = self.pairs(np.arange(21_000, 24_000), of)
        with torch.no_grad():
            answers = model(pairs.inputs.items).argmax(1).numpy().reshape(-1, 2)
        labels = self.labels[21_000:24_000]
        worst = min((answers[labels == label, value] == label).mean() for label in (0, 1) for value in (0, 1))
        return (answers[:, 0] != answers[:, 1]).mean(), worst


def with_leace(model, pairs, layer):
    """A copy with LEACE (Belrose et al. 2023) at the input of one linear layer, fitted on all the pairs."""
    twin = copy.deepcopy(model)
    target = twin.get_submodule(layer)
    states = []
    with target.register_forward_pre_hook(lambda _, given: states.append(given[0].double())), torch.no_grad():
        twin(pairs.inputs.items)
    mean = states[0].mean(0)
    centred = states[0] - mean
    cross = centred.T @ torch.tensor(pairs.concept.codes - pairs.concept.codes.mean())
    covariance = centred.T @ centred
    read = torch.linalg.solve(covariance + 1e-3 * covariance.diag().mean() * torch.eye(len(mean)), cross)
    read, cross, mean = (read / (read @ cross)).float(), cross.float(), mean.float()
    target.register_forward_pre_hook(lambda _, given: given[0] - ((given[0] - mean) @ read)[:, None] * cross)
    return twin


def tuned_on_labels(model, pairs, rate, steps=300):
    """A copy with every weight tuned on all the pairs' labels, and nothing to make their members agree."""
    return fit(copy.deepcopy(model), pairs.inputs.items, torch.tensor(pairs.label.codes), steps, rate)
