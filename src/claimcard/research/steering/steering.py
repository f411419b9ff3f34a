"""Adding a direction while a language model generates. That shows control, and says nothing of natural use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, at_least
from claimcard.core.record import Estimate
from claimcard.core.site import Site
from claimcard.core.stats import Confidence, Jackknife, blocks_of, jackknife_variance
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.probes import probe
from claimcard.evidence.targets import sampled
from claimcard.mechanism.diagnostics import Reachability, reachability
from claimcard.mechanism.interventions import mean_steps
from claimcard.mechanism.states import ObservedStates, connect, observe_states, split_in_half, with_states
from claimcard.model.subject import Subject, as_subject
from claimcard.network.anatomy import check_has_an_outcome
from claimcard.network.edits import Add, Erase, Run, step_at
from claimcard.network.engine.generation import continuations
from claimcard.network.engine.generation_edits import editing
from claimcard.network.engine.replies import ReplySession, session_for
from claimcard.network.engine.session import Session
from claimcard.network.huggingface import is_causal_lm
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inspection import over_vocabulary
from claimcard.network.operations import opened
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace
from claimcard.network.tensors import finite_tensor
from claimcard.research.steering.result import Dose, SteeringSweep

# MERGED: The vectors that steering adds: the user's own, or those of the heads that best tell a concept.


Vectors = dict[Site, Tensor]


def checked_vectors(vectors: Mapping[Any, Any] | Subspace) -> Vectors:
    checked = {}
    for site, vector in _by_site(vectors).items():
        if site.position not in (None, "all", "last"):
            raise InputError(
                f"New tokens have no position {site.position!r}. Use '@last', or leave the position out, as in "
                f"{{{str(replace(site, position=None))!r}: ...}}."
            )
        checked[site] = (
            step_at(site, vector) if isinstance(vector, Subspace) else finite_tensor(vector, "vector").flatten()
        )
    return checked


def belonging_checks(vectors: Mapping[Any, Any] | Subspace) -> Run:
    """Edits that are never run. Checking them refuses a subspace that was fitted on other weights."""
    edits = []
    for site, vector in _by_site(vectors).items():
        if isinstance(vector, Subspace) and vector.origin:
            edits.append(Erase(site, vector.marked(vector.origin.method, vector.origin.model)))
    return tuple(edits)


def _by_site(vectors: Mapping[Any, Any] | Subspace) -> dict[Site, Any]:
    if isinstance(vectors, Subspace) and vectors.origin and vectors.origin.site:
        vectors = {vectors.origin.site: vectors}
    if not isinstance(vectors, Mapping) or not vectors:
        raise InputError("Give a card's subspace, or a vector for each site, as in {'transformer.h.6@last': vector}.")
    return {Site.parse(site): vector for site, vector in vectors.items()}


def additions(vectors: Vectors, dose: float) -> Run:
    return tuple(Add(site, vector, dose) for site, vector in vectors.items())


def mean_step_vector(observed: ObservedStates, rows: Indices) -> Vectors:
    """The mean step from the first concept value to the second, at the site two thirds of the way up."""
    site = observed.sites[2 * (len(observed.sites) - 1) // 3]
    return checked_vectors({site: mean_steps(observed, site, rows)[0]})


class _Head(NamedTuple):
    site: Site
    auc: float
    step_in_sigmas: float
    vector: Floats


def top_head_vectors(runner: Runner, observed: ObservedStates, rows: Indices, count: int) -> Vectors:
    """One standard deviation along the mean step, for each of the heads with the best cross-validated AUC."""
    at_least(1, heads=count)
    heads: list[_Head] = []
    with progress.stage("Probing heads"):
        layers = [replace(site, position="last") for site in observed.model.attention_sites()]
        places = [observed.model.heads_side_by_side(layer) for layer in layers]
        observed = with_states(runner, observed, [site for site, _ in places])
        for layer, (site, head_width) in zip(layers, places, strict=True):
            heads += _moved_heads(observed, layer, site, head_width, rows)
    if count > len(heads):
        raise InputError(f"The concept moves {len(heads)} heads, and {count} were asked for. Ask for fewer.")
    # Many heads may reach an AUC of 1, and then the larger step goes first.
    heads.sort(key=lambda head: (head.auc, head.step_in_sigmas), reverse=True)
    return checked_vectors({head.site: head.vector for head in heads[:count]})


def _moved_heads(observed: ObservedStates, layer: Site, site: Site, head_width: int, rows: Indices) -> Iterator[_Head]:
    """Those of a layer's heads that the concept moves. `site` holds their outputs side by side."""
    layer_states = observed.states(site, rows)  # [rows, heads × head_width]
    layer_step = mean_steps(observed, site, rows)[0]
    for head, features in enumerate(np.arange(len(layer_step)).reshape(-1, head_width)):
        states = layer_states[:, features]
        step = layer_step[features]
        length = np.linalg.norm(step)
        if not length:
            continue
        sigma = (states @ step).std() / length
        if sigma:
            auc = probe(states, observed.targets.take(rows), observed.seed).auc
            yield _Head(replace(layer, head=head), auc, length / sigma, sigma * step / length)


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
def steer(model: nn.Module | Subject, vectors: Mapping[Any, Any] | Subspace, dose: float = 1.0) -> Iterator[None]:
    """Within this block, every pass of the model adds `dose` times a vector at each of some sites.

    That holds for plain passes and for the model's own `generate`, on any batch of prompts. The model is in evaluation
    mode meanwhile.

    Args:
        model: A Hugging Face causal language model, which may have a PEFT adapter, or a `Subject` of one.
        vectors: A vector for each site. A bare site covers every token, and `@last` the prompt's last token and all
            that follow, as in `Subject.generate`. A card's subspace, alone or in place of a vector, stands for the
            concept's natural step.
        dose: What the vectors are multiplied by.

    Yields:
        Nothing. The hooks are removed when the block ends.

    Raises:
        InputError: If the model does not generate, or a vector or a position does not fit its site.

    Examples:
        >>> ids = torch.tensor([[5, 7, 12]])
        >>> with cc.steer(language_model, {"transformer.h.1@last": torch.arange(32.0)}, dose=0.5):
        ...     steered = language_model.module(ids).logits
        >>> torch.equal(steered, language_model.module(ids).logits)
        False
    """
    subject = as_subject(model)
    checked = checked_vectors(vectors)
    amount = finite_tensor(dose, "dose")
    if not is_causal_lm(subject.module):
        raise InputError("Only a Hugging Face causal language model generates. For other models, run an Add edit.")
    # Sites are found by tracing one pass, and any few tokens will do for that.
    ids = np.arange(1, 6)[None]
    any_prompt = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    with opened(Subject(subject.module, engine="plain"), any_prompt) as session:
        session.check([belonging_checks(vectors)], 1)
        scaled = {site: amount * vector for site, vector in checked.items()}
        run = additions(scaled, 1)
        session.check([run], 1)
        with editing(session, run):
            yield


def steering_sweep(
    model: nn.Module | Subject,
    examples: Examples,
    site: Site | str | None = None,
    *,
    heads: int | None = None,
    vectors: Mapping[Any, Any] | None = None,
    doses: Sequence[float] = DOSES,
    prompts: Any = None,
    unrelated: Sequence[str] = UNRELATED,
    seed: int = 0,
) -> SteeringSweep:
    """Fit a direction on half of the examples, and measure each dose's effect, side effects and reachability.

    The target is the second of two answers against the first, or the judge's score of written replies.

    Args:
        model: A `Subject` of a causal language model, with two answers or a judge.
        examples: Texts or conversations with two concept values. They may have two answers each.
        site: Where to add. Dose 1 is the mean step from the first concept value to the second. By default, the block
            two thirds of the way up.
        heads: In place of a site: so many heads, those that best tell the concept (Li et al. 2023). Dose 1 is one
            standard deviation along each head's mean step.
        vectors: In place of either: your own vector for each of some sites.
        prompts: Where to measure the target. By default, the other half of the examples, or a random 128 of them.
            `Examples` bring their own answers.
        doses: The multiples of the direction to try. Dose 0 is always among them.
        unrelated: The prompts on which side effects are measured.
        seed: Chooses the halves, and the prompts among them.

    Returns:
        Each dose's figures and a sample of what the model then writes, with the `vectors` for `steer`.

    Raises:
        InputError: If the model or the examples are of another kind, or more than one of `site`, `heads` and `vectors`
            is given.

    Examples:
        >>> sweep = cc.steering_sweep(language_model, sentences, doses=[1])
        >>> [each.dose for each in sweep.doses]
        [0.0, 1.0]
    """
    subject = as_subject(model)
    doses = sorted({0.0, *finite_tensor(doses, "doses").flatten().tolist()})
    marks = examples.inputs.marks if isinstance(examples, Examples) else None
    answers = (marks and marks[0].answers) or subject.answers
    if not is_causal_lm(subject.module) or not (len(answers) == 2 or subject.interface.judge):
        raise InputError(
            "Steering takes a causal language model and two answers, such as --answer ' he' --answer ' she', or a "
            "judge of its replies."
        )
    if sum(choice is not None for choice in (site, heads, vectors)) > 1:
        raise InputError("Give only one of a site, a number of heads, and vectors.")
    direction = None if vectors is None else checked_vectors(vectors)
    options = AuditOptions.of(sites=[site] if site else direction, seed=seed)

    with connect(subject, examples, options.sites, seed=seed) as (runner, setup):
        observed = observe_states(runner, setup, options)
        if len(observed.swaps.names) != 1 or not examples.inputs.is_text:
            raise InputError("Steering takes texts with two concept values. Keep the examples of two.")
        split = split_in_half(observed, seed)
        if heads is not None:
            direction = top_head_vectors(runner, observed, split.fit, heads)
        elif direction is None:
            direction = mean_step_vector(observed, split.fit)
        observed.model.check([additions(direction, 1)])
        runs = [additions(direction, dose) for dose in doses]
        unsteered = doses.index(0)

        # A table is often sorted, so its first rows may all be of one kind.
        kept, _ = sampled(len(split.held_out), MOST_PROMPTS, seed)
        rows = split.held_out[kept]
        texts, groups = _prompts(observed, rows, prompts)
        check_has_an_outcome(subject, texts)
        on_prompts = session_for(Encoded(subject.interface, texts))
        with progress.stage("Trying each dose"):
            logits = observed.outputs.logits(to_floats(on_prompts.run(runs)))  # [doses, prompts, 1]
        targets = _mean_changes(logits[..., 0], unsteered, groups)
        divergences = _side_effects(over_vocabulary(on_prompts, Rows.of(unrelated)), runs, unsteered)
        distances = _distances_from_real_states(runner, list(direction), runs, split.fit, rows)
    samples = _samples(subject, texts.take(np.arange(1)), runs)

    measured = []
    for index, dose in enumerate(doses):
        found = Dose(
            dose=dose,
            target=targets[index].value,
            low=targets[index].low,
            high=targets[index].high,
            kl=divergences[index],
            distance=np.median(distances[index].edited),
            reachable=distances[index].reachable,
            sample=samples[index],
        )
        measured.append(found)
    slopes = np.sign(np.diff([target.value for target in targets]))
    return SteeringSweep(
        model=subject.name,
        target=observed.outputs.tested[0],
        unit="points" if subject.interface.judge else "logits",
        prompts=len(texts),
        unrelated=len(unrelated),
        sample_prompt=str(texts.describe(0)),
        limit=distances[0].limit,
        monotonic=len(set(slopes) - {0}) == 1,
        doses=measured,
        vectors={str(place): vector.tolist() for place, vector in direction.items()},
    )


def _prompts(observed: ObservedStates, rows: Indices, given: Any) -> tuple[Rows, Indices]:
    """The texts on which the target is measured, and the group of each. The user's own count as independent."""
    if given is None:
        return observed.examples.inputs.take(rows), observed.targets.group[rows]
    texts = given.inputs if isinstance(given, Examples) else Rows.of(given)
    return texts, np.arange(len(texts))


def _mean_changes(logits: Floats, unsteered: int, groups: Indices) -> list[Estimate]:
    """Each dose's mean change of `logits`, `[doses, prompts]`, with a jackknife interval over the groups."""
    jackknife = Jackknife(blocks_of(groups))
    means = jackknife.means((logits - logits[unsteered]).T)  # The first row leaves no block out.
    errors = np.sqrt(abs(jackknife_variance(means)))
    intervals = Confidence(jackknife.degrees).signed(means[0], errors)
    return [intervals.at(index) for index in range(len(logits))]


def _side_effects(unrelated: Session, runs: Sequence[Run], unsteered: int) -> list[float]:
    """For each dose, the mean KL divergence of the next token's distribution from the unsteered one."""

    def log_probabilities(run: Run) -> Tensor:
        return unrelated.run([run])[0].double().log_softmax(-1)  # [prompts, vocabulary]

    before = log_probabilities(runs[unsteered])
    divergences = []
    for run in runs:
        divergence = (before.exp() * (before - log_probabilities(run))).sum(1).mean()
        divergences.append(max(float(divergence), 0))  # Rounding can take it below zero.
    return divergences


def _distances_from_real_states(
    runner: Runner, sites: list[Site], runs: Sequence[Run], reference_rows: Indices, rows: Indices
) -> list[Reachability]:
    def states(of_rows: Indices, under: Run = ()) -> Floats:
        """`[rows, features]`, with the steered sites side by side."""
        return np.hstack([to_floats(part) for part in runner.capture(sites, of_rows, under=under).values()])

    reference = states(reference_rows)
    real = states(rows)
    return [reachability(reference, real, states(rows, run)) for run in runs]


def _samples(subject: Subject, prompt: Rows, runs: Sequence[Run]) -> list[str]:
    samples = []
    with opened(subject, prompt) as session, progress.stage("Generating samples"):
        for run in runs:
            if isinstance(session, ReplySession):
                samples += session.replies(run, prompt.rows)
            else:
                samples += continuations(session, run, prompt.rows, max_new_tokens=16, num_return_sequences=1)
            progress.advance(len(samples) / len(runs))
    return samples
