"""Does an inspection model use the plant that an image came from? It follows
docs/tutorials/plant-investigation.md.

Run `python examples/plant_investigation.py [FOLDER]`. It needs no download.
"""

import csv
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from inspection import DEFECTS, PLANTS, Inspector, draw, render, train
from matplotlib.figure import Figure
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import cross_entropy

import claimcard as cc

CONFOUNDED = {"dark_defect_rate": 0.95, "other_defect_rate": 0.2}
SITE, LATER = "blocks.1", "blocks.3"
DARK = PLANTS["D"]
LOADER = """import sys
sys.path.insert(0, {examples!r})
from plant_investigation import load
def before(): return load({folder!r}, "before")
def after(): return load({folder!r}, "after")
"""


def load(folder, name):
    model = Inspector()
    model.load_state_dict(load_file(Path(folder) / f"{name}.safetensors"))
    return model


def accuracy(model, parts):
    return float((cc.Subject(model).predict(render(parts)).argmax(1).numpy() == parts.defect).mean())


def probe_accuracy(model, parts):
    """How well a linear probe tells plant D from the others, on held-out images."""
    states = cc.Subject(model).capture(render(parts), [SITE])[SITE]
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return cross_val_score(probe, states, parts.plant == "D", scoring="balanced_accuracy").mean()


def draw_clusters(model, parts, path):
    points = PCA(2).fit_transform(cc.Subject(model).capture(render(parts), [SITE])[SITE])
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for plant, colour, marker in zip(PLANTS, ("#0072b2", "#56b4e9", "#009e73", "#d55e00"), "os^x", strict=True):
        axes.scatter(*points[parts.plant == plant].T, s=10, color=colour, marker=marker, label=f"plant {plant}")
    axes.set(title=f"States at {SITE}", xlabel="first principal component", ylabel="second")
    axes.legend()
    figure.savefig(path, dpi=110)


def matched_pairs(count, dark=DARK, rigs=False, plants=("A", "B", "C"), seed=7):
    """Each part in its own plant's enclosure, and in a darker one.

    Re-rendering gives exact pairs. Two rigs give two photographs, each with its own noise, so a second photograph on
    each rig is the placebo.
    """
    parts = draw(count, seed=seed + rigs)
    plant = np.resize(plants, count)
    sides = [replace(parts, plant=plant).at([PLANTS[name] for name in plant]), parts.at(dark)]

    def photographs(first_shot):
        return torch.cat([render(side, first_shot + index if rigs else None) for index, side in enumerate(sides)])

    defect = np.tile(np.take(DEFECTS, parts.defect), 2)
    return cc.Examples(
        photographs(0),
        np.repeat(["bright", "dark"], count),
        label=defect,
        pair=np.tile(np.arange(count), 2),
        placebo=photographs(2) if rigs else None,
        by={"plant": np.tile(plant, 2), "light": np.tile(parts.light, 2)},
        name="enclosure",
    )


def numbered(pairs):
    """The same pairs with each label as the number of its class, since the model has no names for them."""
    rows = np.arange(len(pairs))
    labels = [DEFECTS.index(name) for name in pairs.label.cells(rows)]
    return cc.Examples(pairs.inputs, pairs.concept.cells(rows), labels, pairs.pair.cells(rows), name="enclosure")


def intervene(model, pairs):
    """Patch, remove and add the enclosure's direction on bright images, and then rescue."""
    subject, count = cc.Subject(model), len(pairs) // 2
    here, there = (cc.fit_subspace(subject, matched_pairs(200, rigs=True), site) for site in (SITE, LATER))
    bright, dark = pairs.inputs.items[:count], pairs.inputs.items[count:]
    states = [subject.capture(images, [SITE])[SITE] for images in (bright, dark)]
    patch = cc.Patch(SITE, states[1], here)
    runs = {
        "unedited": (),
        "patch": (patch,),
        "remove": (cc.Erase(SITE, here),),
        "add": (cc.Add(SITE, (states[1] - states[0]).mean(0)),),
        "patch and rescue": (patch, cc.Rescue(LATER, there)),
    }
    truth = torch.tensor([DEFECTS.index(name) for name in pairs.label.cells(np.arange(count))])
    logits, features = subject.run(bright, list(runs.values())), subject.capture(bright, [LATER])[LATER]
    print(f"  {'':18}{'sound logit':>12}{'among defects':>15}{'log loss':>10}{'later features':>16}")
    for (name, run), edited in zip(runs.items(), logits, strict=True):
        change = edited - logits[0]
        target = (change[:, 0] - change[:, 1:].mean(1)).mean()
        others = (change[:, 1:] - change[:, 1:].mean(1, keepdim=True)).square().mean().sqrt()
        moved = subject.capture(bright, [LATER], edits=run)[LATER] - features
        later, loss = moved.norm() / (features - features.mean(0)).norm(), cross_entropy(edited, truth)
        print(f"  {name:18}{target:+12.2f}{others:15.2f}{loss:10.2f}{later:16.2f}")


def gate(folder, name):
    """The command that a pipeline would run."""
    columns = ["--input", "image", "--concept", "enclosure", "--pair", "pair", "--label", "defect", "--fail-if", "used"]
    arguments = [
        "audit",
        f"{folder / 'models.py'}:{name}",
        folder / "pairs.csv",
        *columns,
        "--out",
        folder / f"gate-{name}",
    ]
    return subprocess.run([sys.executable, "-m", "claimcard", *arguments], stdout=subprocess.DEVNULL).returncode


def save_for_the_gate(folder, pairs, models):
    for name, model in models.items():
        save_file(model.state_dict(), folder / f"{name}.safetensors")
    (folder / "models.py").write_text(LOADER.format(examples=str(Path(__file__).resolve().parent), folder=str(folder)))
    (folder / "images").mkdir(exist_ok=True)
    with (folder / "pairs.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["pair", "image", "enclosure", "defect"])
        for row, image in enumerate(pairs.inputs.items):
            Image.fromarray(image[0].mul(255).round().byte().numpy()).save(folder / "images" / f"{row}.png")
            table.writerow([pairs.pair.at(row), f"images/{row}.png", pairs.concept.at(row), pairs.label.at(row)])


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    results = {}

    def audited(name, model, examples, **options):
        card = cc.audit(model, examples, role="nuisance", **options)
        card.save(folder / name)
        results[name] = card.action.name
        print(f"  {name}: {card.summary}\n    Action: {card.action.step} {card.action.reason}")
        return card

    print("1. Train on data in which plant D has a darker enclosure and more defects.")
    before, ordinary, balanced = train(draw(6000, 0, **CONFOUNDED)), draw(1000, 1, **CONFOUNDED), draw(1000, 2)
    print(
        f"  Accuracy on the ordinary test set: {accuracy(before, ordinary):.1%}; on a balanced one: "
        f"{accuracy(before, balanced):.1%}"
    )

    print("2. The plants form clusters, and a probe reads them. Neither shows use.")
    draw_clusters(before, balanced, folder / "clusters.png")
    results["probe before"] = probe_accuracy(before, balanced)
    print(f"  Probe accuracy: {results['probe before']:.1%}")

    found = cc.screen(before, render(ordinary), ordinary.defect)
    found.save(folder / "screen")
    results["screen"] = [finding.name for finding in found.findings]
    print(
        "  A screen, with no hint:", *(f"{each.name} ({each.share:.0%})" for each in found.findings[:5]), sep="\n    "
    )

    print("3. Intervene on matched pairs.")
    pairs = matched_pairs(400)
    intervene(before, pairs)

    print("4. Audit, across plants, defect types, lighting and checkpoints. Then on a smaller set from two rigs.")
    checkpoints = [train(draw(6000, 0, **CONFOUNDED), seed, steps) for seed, steps in ((0, 300), (1, 600))]
    card = audited("before", before, pairs, decision="general", checkpoints=checkpoints)
    print("   ", card.sufficiency, card.profile["across_groups"].summary, card.profile["across_checkpoints"].summary)
    audited("two-rigs", before, matched_pairs(120, rigs=True))

    print("5. Repair the model.")
    fixed = cc.repair(before, numbered(matched_pairs(2000, seed=9)))
    fixed.save(folder / "repair")
    results["repaired share"] = fixed.after.decisions.share
    print(f"  {fixed.chosen}. {fixed.reason}")
    print(f"  Balanced accuracy: {accuracy(fixed.model, balanced):.1%}")

    print("6. Retrain on balanced data, and run the gate before and after.")
    after = train(draw(6000, 3), enclosures=(0, 1))
    results["probe after"] = probe_accuracy(after, balanced)
    print(f"  Balanced accuracy: {accuracy(after, balanced):.1%}. Probe accuracy: {results['probe after']:.1%}")
    release_pairs = matched_pairs(4000, seed=11)  # A clearance needs enough cases of each defect.
    audited("after", after, release_pairs)
    save_for_the_gate(folder, release_pairs, {"before": before, "after": after})
    results["gate"] = gate(folder, "before"), gate(folder, "after")
    print("  The gate exits {} before, and {} after.".format(*results["gate"]))

    print("7. Two other worlds.")
    audited("one-light", train(draw(6000, 4, 0.99, 0.05, only_in_side_light=True), steps=1000), pairs)
    audited("similar-plants", after, matched_pairs(400, dark=PLANTS["A"] - 0.02, plants=["A"]), decision="record")
    return results


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "claimcard-plant-investigation").resolve())
