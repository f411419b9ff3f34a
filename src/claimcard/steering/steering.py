"""Adding a direction while a language model generates. That shows control, and says nothing of natural use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.edits import Add, Run
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.core.stats import Confidence, Jackknife, blocks_of, jackknife_variance
from claimcard.core.tensors import finite_tensor
from claimcard.data.examples import Examples
from claimcard.data.inputs import Inputs
from claimcard.geometry.probes import probe
from claimcard.geometry.targets import sampled
from claimcard.measure.connect import connect
from claimcard.measure.interventions import mean_steps
from claimcard.measure.observed import Observed, observe, with_states
from claimcard.measure.reachability import reachability
from claimcard.measure.split import split_in_half
from claimcard.models.huggingface import is_causal_lm
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.inspect.features import over_vocabulary
from claimcard.models.runner import Runner
from claimcard.models.running.generation import continuation, editing
from claimcard.models.running.session import Session
from claimcard.models.subject import Subject, as_subject, opened
from claimcard.options import AuditOptions
from claimcard.patching.records import Dose, SteeringSweep

DOSES = (-2, -1, -0.5, 0, 0.5, 1, 2)
MOST_PROMPTS = 128
UNRELATED = (
    "The recipe calls for two cups of",
    "Water boils at a temperature of",
    "The train to the coast leaves at",
    "To sort a list, the program first",
    "In winter the lake is covered with",
    "The price of oil fell after",
    "Turn left at the end of the",
    "The museum opened in the year",
)


@contextmanager
def steer(model: nn.Module | Subject, vectors: Mapping[Any, Any], dose: float = 1.0) -> Iterator[None]:
    """Within this block, every pass of the model adds `dose` times a vector at each of some sites.

    That holds for plain passes and for the model's own `generate`, on any batch of prompts. The model is in evaluation
    mode meanwhile.

    Args:
        model: A Hugging Face causal language model, which may have a PEFT adapter, or a `Subject` of one.
        vectors: A vector for each site. A bare site covers every token, and `@last` the prompt's last token and all
            that follow, as in `Subject.generate`.
        dose: What the vectors are multiplied by.
    """
    subject, checked = as_subject(model), _checked(vectors)
    amount = finite_tensor(dose, "dose")
    if not is_causal_lm(subject.module):
        raise InputError("Only a Hugging Face causal language model generates. For other models, run an Add edit.")
    ids = np.arange(1, 6)[None]
    with opened(
        Subject(subject.module, engine="plain"), {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    ) as session:
        scaled = {site: amount * vector for site, vector in checked.items()}
        with editing(session, _added(scaled, 1)):
            yield


def steering_sweep(
    model: nn.Module | Subject,
    examples: Examples,
    site: Site | str | None = None,
    *,
    heads: int | None = None,
    vectors: Mapping[Any, Any] | None = None,
    doses: Sequence[float] = DOSES,
    prompts: Sequence[str] | None = None,
    unrelated: Sequence[str] = UNRELATED,
    seed: int = 0,
) -> SteeringSweep:
    """Fit a direction on half of the examples, and measure each dose's effect, side effects and reachability.

    The target is the second of the subject's two answers against the first.

    Args:
        site: Where to add. Dose 1 is the mean step from the first concept value to the second. By default, the block
            two thirds of the way up.
        heads: In place of a site: so many heads, those that best tell the concept (Li et al. 2023). Dose 1 is one
            standard deviation along each head's mean step.
        vectors: In place of either: your own vector for each of some sites.
        prompts: Where to measure the target. By default, the other half of the examples, or a random 128 of them.
        doses: The multiples of the direction to try. Dose 0 is always among them.
        unrelated: The prompts on which side effects are measured.
        seed: Chooses the halves, and the prompts among them.
    """
    subject, doses = as_subject(model), sorted({0.0, *finite_tensor(doses, "doses").flatten().tolist()})
    if not is_causal_lm(subject.module) or len(subject.answers) != 2:
        raise InputError(
            "Steering takes a causal language model and two answers, such as --answer ' he' --answer ' she'."
        )
    if sum(choice is not None for choice in (site, heads, vectors)) > 1:
        raise InputError("Give only one of a site, a number of heads, and vectors.")
    given = None if vectors is None else _checked(vectors)
    options = AuditOptions.of(sites=[site] if site else given, seed=seed)
    with connect(subject, examples, options.sites) as (runner, setup):
        observed = observe(runner, setup, options)
        if len(observed.swaps.names) != 1 or examples.inputs.kind != "text":
            raise InputError("Steering takes texts with two concept values. Keep the examples of two.")
        split = split_in_half(observed, seed)
        if heads is not None:
            given = _top_heads(runner, observed, split.fit, heads)
        elif given is None:
            chosen = observed.sites[2 * (len(observed.sites) - 1) // 3]
            given = _checked({chosen: mean_steps(observed, chosen, split.fit)[0]})
        observed.model.check([_added(given, 1)])
        # A table is often sorted, so its first rows may all be of one kind.
        kept, _ = sampled(len(split.held_out), MOST_PROMPTS, seed)
        rows = split.held_out[kept]
        texts = observed.examples.inputs.subset(rows) if prompts is None else Inputs.of(prompts)
        groups = observed.targets.group[rows] if prompts is None else np.arange(len(texts))
        session, runs = Session(Encoded(subject.interface, texts)), [_added(given, dose) for dose in doses]
        logits = observed.outputs.logits(to_floats(session.run(runs)))
        knife = Jackknife(blocks_of(groups))
        changes = knife.means((logits - logits[doses.index(0)])[..., 0].T)
        targets = Confidence(knife.degrees).signed(changes[0], np.sqrt(abs(jackknife_variance(changes))))
        aside = over_vocabulary(session, Inputs.of(unrelated))
        before = aside.run([runs[doses.index(0)]])[0].double().log_softmax(-1)
        kls = [(before.exp() * (before - aside.run([run])[0].double().log_softmax(-1))).sum(1).mean() for run in runs]
        reference, real = _states(runner, given, (), split.fit), _states(runner, given, (), rows)
        reaches = [reachability(reference, real, _states(runner, given, run, rows)) for run in runs]
    found, prompt = [], str(texts.describe(0))
    with opened(subject, texts.subset(np.arange(1))) as first, progress.stage("Generating samples"):
        for index, (dose, kl, reached) in enumerate(zip(doses, kls, reaches, strict=True)):
            sample = continuation(first, 0, runs[index], max_new_tokens=16, num_return_sequences=1)
            target, distance = targets.at(index), np.median(reached.edited)
            found.append(
                Dose(
                    dose=dose,
                    target=target.value,
                    low=target.low,
                    high=target.high,
                    kl=max(float(kl), 0),
                    distance=distance,
                    reachable=reached.reachable,
                    sample=sample,
                )
            )
            progress.advance(len(found) / len(doses))
    return SteeringSweep(
        model=subject.name,
        target=observed.outputs.tested[0],
        prompts=len(texts),
        unrelated=len(unrelated),
        sample_prompt=prompt,
        limit=reaches[0].limit,
        monotonic=len(set(np.sign(np.diff(targets.value))) - {0}) == 1,
        doses=found,
        vectors={str(site): vector.tolist() for site, vector in given.items()},
    )


def _checked(vectors: Mapping[Any, Any]) -> dict[Site, Tensor]:
    if not isinstance(vectors, Mapping) or not vectors:
        raise InputError("Give a vector for each site, as in {'transformer.h.6@last': vector}.")
    found = {Site.parse(site): finite_tensor(vector, "vector").flatten() for site, vector in vectors.items()}
    for site in found:
        if site.position not in (None, "all", "last"):
            raise InputError(f"New tokens have no position {site.position!r}. Use '@last', or leave the position out.")
    return found


def _added(vectors: Mapping[Site, Tensor], dose: float) -> Run:
    return tuple(Add(site, vector, dose) for site, vector in vectors.items())


def _states(runner: Runner, vectors: Mapping[Site, Tensor], under: Run, rows: Indices) -> Floats:
    return np.hstack([to_floats(part) for part in runner.capture(list(vectors), rows, under=under).values()])


def _top_heads(runner: Runner, observed: Observed, rows: Indices, count: int) -> dict[Site, Tensor]:
    """Heads in order of cross-validated AUC. Many may reach 1, and then the larger step, in its own σ, goes first."""
    at_least(1, heads=count)
    found = []
    with progress.stage("Probing heads"):
        layers = [replace(site, position="last") for site in observed.model.attention_sites()]
        places = [observed.model.heads_side_by_side(layer) for layer in layers]
        observed = with_states(runner, observed, [site for site, _ in places])
        for layer, (site, size) in zip(layers, places, strict=True):
            states, step = observed.states(site)[rows], mean_steps(observed, site, rows)[0]
            for head, own in enumerate(np.arange(len(step)).reshape(-1, size)):
                length = np.linalg.norm(step[own])
                if length and (sigma := (states[:, own] @ step[own]).std() / length):
                    auc = probe(states[:, own], observed.targets.take(rows), observed.seed).auc
                    found.append((auc, length / sigma, replace(layer, head=head), sigma * step[own] / length))
    if count > len(found):
        raise InputError(f"The concept moves {len(found)} heads, and {count} were asked for. Ask for fewer.")
    return _checked(
        {site: vector for *_, site, vector in sorted(found, key=lambda item: item[:2], reverse=True)[:count]}
    )
