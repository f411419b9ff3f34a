"""Export a repaired model as ordinary weight files, with a suite that audits it."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from claimcard.core import constants
from claimcard.core.errors import OutputError, first_line
from claimcard.core.files import content_of, is_folder
from claimcard.core.output_folder import OutputFolder
from claimcard.core.saved_files import CARD, json_object
from claimcard.data.examples import Examples
from claimcard.evidence.options import AuditOptions
from claimcard.model.subject import Subject
from claimcard.network import huggingface, loading
from claimcard.network.inputs.images import saved_processor
from claimcard.network.state_guard import fingerprint
from claimcard.workflows.gate.export import is_exportable, relative_model_path, rule_keys, stage_suite
from claimcard.workflows.repair.result import CERTIFICATE, LOADER, LOADER_DOCSTRING, MODEL, SUITE_COMMENT, Repair

FORMAT = 2
LOADER_TEXT = """\
{docstring}

from pathlib import Path

from safetensors.torch import load_file

import claimcard as cc


def build():
    here = Path(__file__).parent
    subject = cc.Subject.load(here / {source!r})
    subject.module.load_state_dict(load_file(here / "model/model.safetensors"))
    return subject
"""
_LOADED_SOURCE = re.compile(r"""cc\.Subject\.load\(here / ('[^'\n]*'|"[^"\n]*")\)""")


def check_source(folder: OutputFolder, source: str | None) -> None:
    """Raise an error if saving to this folder would overwrite a file that the original model is loaded from."""
    if source and is_folder(source) and Path(source).resolve() == folder.path.resolve():
        raise OutputError(f"{source!r} holds the model that is being repaired. Save to another folder.")
    folder.protect(_source_paths(source) if source else ())


def _source_paths(source: str) -> Iterator[Path]:
    """Yield the paths that a model is loaded from. An earlier repair's loader also needs its weights and its source."""
    seen = set()
    while constants.names_a_function(source) and (file := Path(source.rpartition(":")[0]).resolve()) not in seen:
        seen.add(file)
        yield file
        if not (loaded := _LOADED_SOURCE.search(content_of(file).decode(errors="replace"))):
            return
        yield file.parent / MODEL
        source = str(file.parent / ast.literal_eval(loaded[1]))
    yield Path(source)


def check_loaded(folder: OutputFolder, subject: Subject, weights: str | None = None) -> None:
    """Like `check_source`, for a model that the user's code loaded. `weights` is the original's fingerprint."""
    if subject.is_predictor:
        return
    check_source(folder, huggingface.source_of(subject.module))
    weights = weights or fingerprint(subject.module)
    if json_object(content_of(folder.path / MODEL / CERTIFICATE)).get("weights") != weights:
        return
    # A repair that found nothing to change saved the original weights, and may be run again.
    if json_object(content_of(folder.path / "before" / CARD)).get("boundary", {}).get("weights") != weights:
        raise OutputError(
            f"{str(folder.path / MODEL)!r} holds the model that is being repaired. Save to another folder."
        )


@dataclass(frozen=True, eq=False)
class Export:
    """Writes a repair's model and suite. `source` is the MODEL argument, and `tests` has each concept's test pairs."""

    subject: Subject
    source: str | None
    tests: Sequence[Examples]
    options: AuditOptions

    @property
    def is_pretrained(self) -> bool:
        return huggingface.pretrained_part(self.subject.module) is self.subject.module

    @property
    def has_a_suite(self) -> bool:
        """Whether a suite can be written, which needs a model that the command can load and pairs that can be saved."""
        interface = self.subject.interface
        loads_alone = self.is_pretrained and not (interface.preprocess or interface.score)
        return (loads_alone or self._needs_a_loader) and all(map(is_exportable, self.tests))

    @property
    def _needs_a_loader(self) -> bool:
        return constants.names_a_function(self.source or "") and not self.is_pretrained

    def __call__(self, folder: OutputFolder, repair: Repair) -> None:
        check_source(folder, self.source)
        check_loaded(folder, self.subject, repair.before.boundary.weights)
        with folder.staging() as staged:
            try:
                self._write_model(staged / MODEL, repair)
            except Exception as error:
                # safetensors and tokenizers report a full disk with exceptions of their own.
                if "os error" not in str(error):
                    raise
                raise OutputError(
                    f"Cannot write the model to {str(folder.path)!r} ({first_line(error)}). No earlier result was "
                    "changed. Free some space, or choose another folder."
                ) from error
        if self.has_a_suite:
            self._stage_suite(folder)

    def _write_model(self, target: Path, repair: Repair) -> None:
        target.mkdir()
        module: Any = self.subject.module
        if self.is_pretrained:
            module.save_pretrained(target)
            for processor in self._processors():
                processor.save_pretrained(target)
        else:
            # Tied weights are written under each of their names, so that a strict `load_state_dict` finds every key.
            weights = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in module.state_dict().items()}
            save_file(weights, target / "model.safetensors", {"certified": json.dumps(repair.certified)})
        certificate = {"format": FORMAT, "certified": repair.certified, "reason": repair.reason}
        certificate |= {
            "weights": repair.after.boundary.weights,
            "concepts": [each.after.concept for each in repair.concepts],
            **repair.model_dump(include={"conditions", "covers", "not_covered"}),
        }
        (target / CERTIFICATE).write_text(json.dumps(certificate, indent=1))

    def _processors(self) -> list[Any]:
        interface = self.subject.interface
        candidates = [interface.preprocess]
        if interface.tokenizer is not None or loading.has_companion(interface.module, "tokenizer"):
            candidates.append(interface.load_tokenizer())
        if not interface.preprocess and loading.has_companion(interface.module, "image processor"):
            candidates.append(saved_processor(interface, "image"))
        return [candidate for candidate in candidates if hasattr(candidate, "save_pretrained")]

    def _stage_suite(self, folder: OutputFolder) -> None:
        model = MODEL
        if self._needs_a_loader:
            source = relative_model_path(folder.path.resolve(), str(self.source))
            folder.write({LOADER: LOADER_TEXT.format(docstring=LOADER_DOCSTRING, source=source).encode()})
            model = f"{LOADER}:build"
        interface = self.subject.interface
        call_options: dict[str, Any] = {"answer": interface.answers, "chat": interface.chat}
        kwargs = json.dumps(interface.chat_template_kwargs, default=str) if interface.chat_template_kwargs else None
        call_options |= {"chat_template_kwargs": kwargs, "truncate": interface.truncate and int(interface.truncate)}
        call_options["output"] = self.subject.output
        tables = {str(number): (f"{number} {pairs.concept.name}", pairs) for number, pairs in enumerate(self.tests, 1)}
        stage_suite(folder, SUITE_COMMENT, {"model": model} | call_options | rule_keys(self.options), tables)
