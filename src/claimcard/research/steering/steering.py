"""Activation steering: choose a direction, add it during generation, and measure the effect of each dose.

Steering shows that a direction can control the output. It does not show that the model normally uses that direction.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, check_at_least
from claimcard.core.record import Estimate
from claimcard.core.site import Site
from claimcard.core.stats import Confidence, Jackknife, blocks_of, jackknife_variance
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.probes import probe
from claimcard.evidence.targets import subsample_with_note
from claimcard.mechanism.diagnostics import Reachability, reachability
from claimcard.mechanism.interventions import mean_steps
from claimcard.mechanism.states import ObservedStates, connect, observe_states, split_in_half, with_states
from claimcard.model.subject import Subject, as_subject
from claimcard.network.anatomy import check_outcome_defined
from claimcard.network.edits import Add, Erase, Run, natural_step_at
from claimcard.network.engine.generation_edits import applying_edits
from claimcard.network.engine.replies import ReplySession, generate_continuations, session_for
from claimcard.network.engine.session import Session
from claimcard.network.huggingface import is_causal_lm
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inspection import vocabulary_session
from claimcard.network.operations import open_session
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace
from claimcard.network.tensors import finite_tensor
from claimcard.research.steering.result import Dose, SteeringSweep

Vectors = dict[Site, Tensor]
DOSES = (-2, -1, -0.5, 0, 0.5, 1, 2)
MAX_PROMPTS = 128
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


def _parse_vectors(vectors: Mapping[Any, Any] | Subspace) -> Vectors:
    parsed = {}
    for site, vector in _by_site(vectors).items():
        if site.position not in (None, "all", "last"):
            raise InputError(
                f"Generated tokens have no position {site.position!r}. Use '@last', or omit the position, as in "
                f"{{{str(replace(site, position=None))!r}: ...}}."
            )
        parsed[site] = (
            natural_step_at(site, vector) if isinstance(vector, Subspace) else finite_tensor(vector, "vector").flatten()
        )
    return parsed


def _origin_check_edits(vectors: Mapping[Any, Any] | Subspace) -> Run:
    """Return edits that are validated but never run, in order to reject a subspace fitted on other weights."""
    edits = []
    for site, vector in _by_site(vectors).items():
        if isinstance(vector, Subspace) and vector.origin:
            edits.append(Erase(site, vector.marked(vector.origin.method, vector.origin.model)))
    return tuple(edits)


def _by_site(vectors: Mapping[Any, Any] | Subspace) -> dict[Site, Any]:
    if isinstance(vectors, Subspace) and vectors.origin and vectors.origin.site:
        vectors = {vectors.origin.site: vectors}
    if not isinstance(vectors, Mapping) or not vectors:
        raise InputError("Pass a card's subspace, or a vector for each site, as in {'transformer.h.6@last': vector}.")
    return {Site.parse(site): vector for site, vector in vectors.items()}


def _add_edits(vectors: Vectors, dose: float) -> Run:
    return tuple(Add(site, vector, dose) for site, vector in vectors.items())


def _mean_shift_vector(observed: ObservedStates, rows: Indices) -> Vectors:
    """Return the mean shift from the first concept value to the second, at the site at two thirds of the depth."""
    site = observed.sites[2 * (len(observed.sites) - 1) // 3]
    return _parse_vectors({site: mean_steps(observed, site, rows)[0]})


class _Head(NamedTuple):
    site: Site
    auc: float
    step_in_sigmas: float
    vector: Floats


def _top_head_vectors(runner: Runner, observed: ObservedStates, rows: Indices, count: int) -> Vectors:
    """Return a one-standard-deviation step along the mean shift for the `count` heads with the best probe AUC.

    The AUC is cross-validated.
    """
    check_at_least(1, heads=count)
    heads: list[_Head] = []
    with progress.stage("Probing heads"):
        layers = [replace(site, position="last") for site in observed.model.attention_sites()]
        head_sites = [observed.model.concatenated_heads(layer) for layer in layers]
        observed = with_states(runner, observed, [site for site, _ in head_sites])
        for layer, (site, head_width) in zip(layers, head_sites, strict=True):
            heads += _responsive_heads(observed, layer, site, head_width, rows)
    if count > len(heads):
        raise InputError(f"The concept affects only {len(heads)} heads, but {count} were requested. Request fewer.")
    # Many heads may reach an AUC of 1, so ties are broken by the size of the shift.
    heads.sort(key=lambda head: (head.auc, head.step_in_sigmas), reverse=True)
    return _parse_vectors({head.site: head.vector for head in heads[:count]})


def _responsive_heads(
    observed: ObservedStates, layer: Site, site: Site, head_width: int, rows: Indices
) -> Iterator[_Head]:
    """Yield the heads of a layer whose output changes with the concept. `site` has their concatenated outputs."""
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


@contextmanager
def steer(model: nn.Module | Subject, vectors: Mapping[Any, Any] | Subspace, dose: float = 1.0) -> Iterator[None]:
    """Add `dose` times a vector at each of the given sites, in every forward pass inside the `with` block.

    This applies to direct calls and to the model's own `generate`, on any batch of prompts. The model is in evaluation
    mode inside the block.

    Args:
        model: A Hugging Face causal language model, which may have a PEFT adapter, or a `Subject` that wraps one.
        vectors: A vector for each site. A site without a position covers every token. `@last` covers the prompt's last
            token and all generated tokens, as in `Subject.generate`. A card's subspace, passed alone or in place of a
            vector, means the concept's natural shift.
        dose: The multiplier of the vectors.

    Yields:
        Nothing. The hooks are removed when the block ends.

    Raises:
        InputError: If the model is not a causal language model, or a vector or position is invalid for its site.

    Examples:
        >>> ids = torch.tensor([[5, 7, 12]])
        >>> with cc.steer(language_model, {"transformer.h.1@last": torch.arange(32.0)}, dose=0.5):
        ...     steered = language_model.module(ids).logits
        >>> torch.equal(steered, language_model.module(ids).logits)
        False
    """
    subject = as_subject(model)
    parsed = _parse_vectors(vectors)
    amount = finite_tensor(dose, "dose")
    if not is_causal_lm(subject.module):
        raise InputError("steer needs a Hugging Face causal language model. For other models, run an Add edit.")
    # Sites are found by tracing one forward pass, for which arbitrary tokens are enough.
    ids = np.arange(1, 6)[None]
    dummy_prompt = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    with open_session(Subject(subject.module, engine="plain"), dummy_prompt) as session:
        session.check([_origin_check_edits(vectors)], 1)
        scaled = {site: amount * vector for site, vector in parsed.items()}
        run = _add_edits(scaled, 1)
        session.check([run], 1)
        with applying_edits(session, run):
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

    The target is the logit difference between the second and first answers, or the judge's score of generated replies.

    Args:
        model: A `Subject` of a causal language model, with two answers or a judge.
        examples: Texts or conversations with two concept values. They may have two answers each.
        site: The site to steer. Dose 1 is the mean shift from the first concept value to the second. By default, the
            block at two thirds of the model's depth.
        heads: Instead of a site, the number of attention heads to steer, chosen by how well they predict the concept
            (Li et al. 2023). Dose 1 is one standard deviation along each head's mean shift.
        vectors: Instead of `site` or `heads`, a mapping from sites to your own vectors.
        prompts: The prompts on which the target is measured. By default, the other half of the examples, or a random
            128 of them. If this is an `Examples` object, its own answers are used.
        doses: The multiples of the direction to try. Dose 0 is always included.
        unrelated: The prompts on which side effects are measured.
        seed: Random seed for the split and the sample of prompts.
        unrelated: The prompts on which side effects are measured.
        seed: Chooses the halves, and the prompts among them.

    Returns:
        The measurements and a generated sample for each dose, with the `vectors` for `steer`.

    Raises:
        InputError: If the model or the examples are unsupported, or more than one of `site`, `heads` and `vectors` is
            given.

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
            "Steering needs a causal language model and two answers, such as --answer ' he' --answer ' she', or a "
            "judge of its replies."
        )
    if sum(choice is not None for choice in (site, heads, vectors)) > 1:
        raise InputError("Pass only one of site, heads and vectors.")
    direction = None if vectors is None else _parse_vectors(vectors)
    options = AuditOptions.of(sites=[site] if site else direction, seed=seed)

    with connect(subject, examples, options.sites, seed=seed) as (runner, setup):
        observed = observe_states(runner, setup, options)
        if len(observed.swaps.names) != 1 or not examples.inputs.is_text:
            raise InputError("Steering needs texts with two concept values. Filter the examples to two values.")
        split = split_in_half(observed, seed)
        if heads is not None:
            direction = _top_head_vectors(runner, observed, split.fit, heads)
        elif direction is None:
            direction = _mean_shift_vector(observed, split.fit)
        observed.model.check([_add_edits(direction, 1)])
        runs = [_add_edits(direction, dose) for dose in doses]
        unsteered = doses.index(0)

        # Sample at random: tables are often sorted, so the first rows may not be representative.
        sample_rows, _ = subsample_with_note(len(split.held_out), MAX_PROMPTS, seed)
        rows = split.held_out[sample_rows]
        texts, groups = _evaluation_prompts(observed, rows, prompts)
        check_outcome_defined(subject, texts)
        prompt_session = session_for(Encoded(subject.interface, texts))
        with progress.stage("Trying each dose"):
            logits = observed.outputs.logits(to_floats(prompt_session.run(runs)))  # [doses, prompts, 1]
        targets = _mean_changes(logits[..., 0], unsteered, groups)
        divergences = _kl_divergences(vocabulary_session(prompt_session, Rows.of(unrelated)), runs, unsteered)
        distances = _reachability_by_dose(runner, list(direction), runs, split.fit, rows)
    samples = _generate_samples(subject, texts.take(np.arange(1)), runs)

    measured = []
    for index, dose in enumerate(doses):
        dose_result = Dose(
            dose=dose,
            target=targets[index].value,
            low=targets[index].low,
            high=targets[index].high,
            kl=divergences[index],
            distance=np.median(distances[index].edited),
            reachable=distances[index].reachable,
            sample=samples[index],
        )
        measured.append(dose_result)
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


def _evaluation_prompts(observed: ObservedStates, rows: Indices, prompts: Any) -> tuple[Rows, Indices]:
    """Return the evaluation prompts and their groups. Prompts supplied by the user are treated as independent."""
    if prompts is None:
        return observed.examples.inputs.take(rows), observed.targets.group[rows]
    texts = prompts.inputs if isinstance(prompts, Examples) else Rows.of(prompts)
    return texts, np.arange(len(texts))


def _mean_changes(logits: Floats, unsteered: int, groups: Indices) -> list[Estimate]:
    """Return each dose's mean change in `logits` (`[doses, prompts]`), with a jackknife interval over groups."""
    jackknife = Jackknife(blocks_of(groups))
    means = jackknife.means((logits - logits[unsteered]).T)  # Row 0 is the full-sample mean.
    errors = np.sqrt(abs(jackknife_variance(means)))
    intervals = Confidence(jackknife.degrees).signed(means[0], errors)
    return [intervals.at(index) for index in range(len(logits))]


def _kl_divergences(unrelated: Session, runs: Sequence[Run], unsteered: int) -> list[float]:
    """Return each dose's mean KL divergence between the unsteered and steered next-token distributions."""

    def log_probabilities(run: Run) -> Tensor:
        return unrelated.run([run])[0].double().log_softmax(-1)  # [prompts, vocabulary]

    before = log_probabilities(runs[unsteered])
    divergences = []
    for run in runs:
        divergence = (before.exp() * (before - log_probabilities(run))).sum(1).mean()
        divergences.append(max(float(divergence), 0))  # Rounding can make it negative.
    return divergences


def _reachability_by_dose(
    runner: Runner, sites: list[Site], runs: Sequence[Run], reference_rows: Indices, rows: Indices
) -> list[Reachability]:
    def states(of_rows: Indices, under: Run = ()) -> Floats:
        """Return the concatenated activations of the steered sites, `[rows, features]`."""
        return np.hstack([to_floats(part) for part in runner.capture(sites, of_rows, under=under).values()])

    reference = states(reference_rows)
    real = states(rows)
    return [reachability(reference, real, states(rows, run)) for run in runs]


def _generate_samples(subject: Subject, prompt: Rows, runs: Sequence[Run]) -> list[str]:
    samples = []
    with open_session(subject, prompt) as session, progress.stage("Generating samples"):
        for run in runs:
            if isinstance(session, ReplySession):
                samples += session.replies([run], prompt.rows)[0]
            else:
                samples += generate_continuations(session, run, prompt.rows, max_new_tokens=16, num_return_sequences=1)
            progress.advance(len(samples) / len(runs))
    return samples
