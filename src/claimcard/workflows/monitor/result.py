"""`Monitor`: a fitted probe with its threshold, its measured rates, and its files."""

from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PrivateAttr

from claimcard.core.arrays import Flags, Floats
from claimcard.core.errors import InputError, torch_required
from claimcard.core.files import content_of, is_folder
from claimcard.core.output_folder import Kind
from claimcard.core.record import Value, read_record
from claimcard.core.tensor_files import load_tensors, tensor_file
from claimcard.evidence.alarms import LinearScorer, Rate, is_flagged
from claimcard.evidence.card.card import digest_of
from claimcard.report.result import Result
from claimcard.workflows.monitor.records import Evaluation, Pooling, Reading

if TYPE_CHECKING:
    from claimcard.workflows.monitor.scoring import Observations, Scorer

RECORD, PAGE, PROBE = "monitor.json", "monitor.html", "monitor.safetensors"
PROBE_FORMAT = 1
MONITOR = Kind("monitor", (RECORD, PAGE, PROBE))


class Monitor(Result):
    """A linear probe on a model's activations, with a threshold that limits its false alarms.

    Attributes:
        model, data: The model's name, and the fingerprint of the examples.
        concept, positive, negative: The concept's name, the value that is flagged, and the other value.
        site, pooling: Where the probe reads, and how it pools the tokens: `first`, `last`, `mean` or `max`.
        penalty: The L2 penalty of the logistic regression. None for the user's own probe.
        options: The number of sites and poolings that were compared.
        threshold: An input is flagged if its score is above this.
        false_alarm_limit: The guaranteed false-alarm rate.
        fitted_rows, threshold_units: The number of rows for fitting, and of independent negatives for the threshold.
        evaluations: The results on the held-out data, on its subgroups, and on each shifted set.
    """

    _described_by = "claimcard.workflows.monitor.description:describe"

    kind: Literal["monitor"] = "monitor"
    model: str
    data: str
    concept: str
    positive: Value
    negative: Value
    site: str
    pooling: Pooling
    penalty: float | None
    options: int
    threshold: float
    false_alarm_limit: float
    fitted_rows: int
    threshold_units: int
    seed: int
    evaluations: list[Evaluation]
    notes: list[str]
    reading: Reading
    probe_digest: str

    _probe_file: bytes = PrivateAttr(default=b"")
    _scorer: Any = PrivateAttr(default=None)

    def __eq__(self, other: object) -> bool:
        """Compare what is stored, and not the model that each monitor is bound to."""
        return isinstance(other, Monitor) and dict(self) == dict(other)

    @classmethod
    def _of(cls, linear: LinearScorer, scorer: "Scorer", **fields: Any) -> "Monitor":
        content = tensor_file("monitor", PROBE_FORMAT, {"centre": linear.centre, "weights": linear.weights})
        watch = cls(**fields, probe_digest=digest_of(content))
        watch._probe_file, watch._scorer = content, scorer
        return watch

    @property
    def recall(self) -> Rate:
        """The share of held-out positives that are flagged: its `value`, and its 95% interval from `low` to `high`."""
        return self.evaluations[0].recall

    @property
    def false_alarms(self) -> Rate:
        """The share of held-out negatives that are flagged, like `recall`."""
        return self.evaluations[0].false_alarms

    def score(self, inputs: Any) -> Floats:
        """Score some inputs. The forward pass stops at the monitor's site.

        Args:
            inputs: `Examples`, or inputs in any form that `Examples` accepts.

        Returns:
            One number for each input, which is higher for likely positives. It is not a probability.

        Raises:
            InputError: If the model fails on the inputs, or its weights have changed.

        Examples:
            >>> cc.monitor(model, examples, false_alarms=0.05).score(inputs).shape
            (400,)
        """
        return self._bound().score(inputs)

    def flag(self, inputs: Any) -> Flags:
        """Decide which inputs raise an alarm.

        Args:
            inputs: As in `score`.

        Returns:
            One bool for each input: whether its score is above the threshold, or is NaN.

        Examples:
            >>> cc.monitor(model, examples, false_alarms=0.05).flag(inputs[:2]).tolist()
            [False, True]
        """
        return is_flagged(self.score(inputs), self.threshold)

    def attach(self) -> "AbstractContextManager[Observations]":
        """Score every forward pass that you run within a `with` block, including those of `generate`.

        The model's outputs are unchanged, and no further pass runs. Give padded batches their `attention_mask`.

        Returns:
            A context manager. Its value has the `scores` and `flags` of each input or prompt so far, and in `steps` the
            scores after each token of the latest `generate`.

        Raises:
            InputError: If the model is in training mode, or its weights have changed.

        Examples:
            >>> watch = cc.monitor(model.eval(), examples, false_alarms=0.05)
            >>> with watch.attach() as seen:
            ...     outputs = model(inputs[:2])
            >>> seen.flags.tolist()
            [False, True]
        """
        return self._bound().attached(self.threshold)

    def _bound(self) -> "Scorer":
        if self._scorer is None:
            raise InputError("This monitor was read without its model. Use Monitor.load(folder, model).")
        return self._scorer

    def to_frame(self) -> Any:
        """Return the results as a table.

        Returns:
            A pandas `DataFrame` with a row for the held-out data, each of its subgroups, and each shifted set. Its
            columns are `data`, `recall`, `false_alarms` and `holds`, the intervals, the counts, `auc`, and the recall
            and false alarms of the baselines. `holds` is None if the set has too few negatives to decide.

        Examples:
            >>> list(cc.monitor(model, examples, false_alarms=0.05).to_frame().columns[:4])
            ['data', 'recall', 'false_alarms', 'holds']
        """
        import pandas as pd

        records = []
        for each in self.evaluations:
            rates = {"recall": each.recall, "false_alarms": each.false_alarms}
            record = {"data": each.data} | {name: rate.value for name, rate in rates.items()} | {"holds": each.holds}
            record |= {f"{name}_{end}": getattr(rates[name], end) for name in rates for end in ("low", "high")}
            record |= {"positives": each.recall.total, "negatives": each.false_alarms.total, "auc": each.auc}
            for source, baseline in each.baselines.items():
                record |= {f"{source}_{name}": getattr(baseline, name).value for name in rates}
            records.append(record)
        return pd.DataFrame(records)

    def without_examples(self) -> "Monitor":
        """Return a copy that can be shared without its data.

        Returns:
            The same monitor, without the texts of its mistakes and the notes on its data.

        Examples:
            >>> cc.monitor(model, examples, false_alarms=0.05).without_examples().evaluations[0].mistakes
            []
        """
        evaluations = [each.model_copy(update={"mistakes": []}) for each in self.evaluations]
        return self.model_copy(update={"evaluations": evaluations, "notes": []})

    def files(self) -> dict[str, bytes]:
        """Return the files that `save` writes.

        Returns:
            A mapping from file name to content.

        Examples:
            >>> sorted(cc.monitor(model, examples, false_alarms=0.05).files())
            ['monitor.html', 'monitor.json', 'monitor.safetensors']
        """
        return super().files() | ({PROBE: self._probe_file} if self._probe_file else {})

    def _folder_kind(self) -> Kind:
        return MONITOR if self._probe_file else super()._folder_kind()

    @classmethod
    def load(cls, folder: str | PathLike[str], model: Any) -> "Monitor":
        """Read a saved monitor, and bind it to its model.

        Args:
            folder: The folder that was passed to `save`.
            model: The module or `Subject` that it was fitted on. The saved chat and truncation settings are applied.

        Returns:
            The monitor, which gives the same scores as before.

        Raises:
            InputError: If a file is missing or damaged, or the model has other weights or another tokenizer.

        Examples:
            >>> watch = cc.monitor(model, examples, false_alarms=0.05)
            >>> watch.save("watch")
            >>> cc.Monitor.load("watch", model).flag(inputs[:2]).tolist()
            [False, True]
        """
        with torch_required():
            from claimcard.workflows.monitor.scoring import Scorer, subject_for

        path = Path(folder) if is_folder(Path(folder)) or Path(folder).name != RECORD else Path(folder).parent
        remedy = "Pass the folder that a monitor was saved in."
        watch = read_record(path / RECORD, "monitor", None, lambda _: cls, remedy)
        with load_tensors(path / PROBE, "monitor", PROBE_FORMAT, "numpy") as (tensors, _):
            linear = LinearScorer(tensors["centre"], tensors["weights"], watch.penalty)
        watch._probe_file = content_of(path / PROBE)
        if digest_of(watch._probe_file) != watch.probe_digest:
            raise InputError(f"{str(path / PROBE)!r} is damaged, or belongs to another monitor. {remedy}")
        watch._scorer = Scorer(subject_for(model, watch.reading), watch.reading, watch.pooling, linear)
        return watch
