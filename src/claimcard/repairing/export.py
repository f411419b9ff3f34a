"""Writing a repaired model as plain weights, with a suite that audits it."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from claimcard.card.repairs import Repair
from claimcard.core import choices, stale
from claimcard.core.errors import InputError, first_line
from claimcard.core.files import check_writable, is_folder, write_files
from claimcard.data.examples import Examples
from claimcard.gate.writing import can_be_written, model_seen_from, rule_keys, suite_text, write_pairs
from claimcard.models import huggingface
from claimcard.models.inputs.images import own_processor
from claimcard.models.subject import Subject
from claimcard.options import AuditOptions

MODEL, CERTIFICATE, SUITE, LOADER = "model", "certificate.json", "suite.toml", "repaired.py"
FORMAT = 1
COMMENT = "The test pairs of a repair. Run this suite on every later version of the model."
LOADER_TEXT = """\
\"\"\"The original model, with the repaired weights.\"\"\"

from pathlib import Path

from safetensors.torch import load_file

import claimcard as cc


def build():
    here = Path(__file__).parent
    subject = cc.Subject.load(here / {source!r})
    subject.module.load_state_dict(load_file(here / "model/model.safetensors"))
    return subject
"""


def check_destination(folder: Path, source: str | None) -> None:
    target = folder / MODEL
    if source and is_folder(source) and Path(source).resolve() in (target.resolve(), folder.resolve()):
        raise InputError(f"{source!r} holds the model that is being repaired. Save to another folder.")
    if target.exists() and not (target / CERTIFICATE).is_file() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{str(target)!r} exists, and is no earlier repair. Move it, or save to another folder.")


@dataclass(frozen=True, eq=False)
class Export:
    """`source` is the model as the command named it, and `tests` each concept's test pairs."""

    subject: Subject
    source: str | None
    tests: Sequence[Examples]
    options: AuditOptions

    @property
    def is_pretrained(self) -> bool:
        return huggingface.pretrained_part(self.subject.module) is self.subject.module

    @property
    def has_a_suite(self) -> bool:
        """A suite needs a model that the command can load, and pairs that a file can hold."""
        interface = self.subject.interface
        loads_alone = self.is_pretrained and not (interface.preprocess or interface.score)
        return (loads_alone or self._needs_a_loader) and all(map(can_be_written, self.tests))

    @property
    def _needs_a_loader(self) -> bool:
        return choices.names_a_function(self.source or "") and not self.is_pretrained

    def __call__(self, folder: Path, repair: Repair) -> None:
        check_destination(folder, self.source or huggingface.source_of(self.subject.module))
        check_writable(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The weights and their certificate arrive together, so that neither is ever found with an earlier other.
            with tempfile.TemporaryDirectory(dir=folder, prefix=".") as staging:
                self._write_model(Path(staging) / MODEL, repair)
                if (folder / MODEL).exists():
                    shutil.move(folder / MODEL, Path(staging) / "earlier")
                shutil.move(Path(staging) / MODEL, folder / MODEL)
        except OSError as error:
            raise InputError(f"Cannot write the model to {str(folder)!r} ({first_line(error)}). Make room.") from error
        stale.remove_written_suite(folder / SUITE, COMMENT)
        if self.has_a_suite:
            self._write_suite(folder)

    def _write_model(self, target: Path, repair: Repair) -> None:
        target.mkdir()
        module: Any = self.subject.module
        if self.is_pretrained:
            module.save_pretrained(target)
            for companion in self._companions():
                companion.save_pretrained(target)
        else:
            # Tied weights are written under each of their names, so that a strict `load_state_dict` finds every key.
            weights = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in module.state_dict().items()}
            save_file(weights, target / "model.safetensors", {"certified": json.dumps(repair.certified)})
        facts = {"format": FORMAT, "certified": repair.certified, "reason": repair.reason}
        facts |= {
            "weights": repair.after.boundary.weights,
            "concepts": [each.after.concept for each in repair.concepts],
        }
        (target / CERTIFICATE).write_text(json.dumps(facts, indent=1))

    def _companions(self) -> list[Any]:
        interface = self.subject.interface
        found = [interface.preprocess]
        if interface.tokenizer is not None or huggingface.has_companion(interface.module, "tokenizer"):
            found.append(interface.load_tokenizer())
        if not interface.preprocess and huggingface.has_companion(interface.module, "image processor"):
            found.append(own_processor(interface, "image"))
        return [each for each in found if hasattr(each, "save_pretrained")]

    def _write_suite(self, folder: Path) -> None:
        audits = []
        for number, pairs in enumerate(self.tests, start=1):
            name = f"pairs/{number}.jsonl"
            audits.append({"name": f"{number} {pairs.concept.name}", "data": name} | write_pairs(folder / name, pairs))
        files = {}
        model = MODEL
        if self._needs_a_loader:
            files[LOADER] = LOADER_TEXT.format(source=model_seen_from(folder, str(self.source))).encode()
            model = f"{LOADER}:build"
        interface = self.subject.interface
        calling = {"answer": interface.answers, "output": self.subject.output, "chat": interface.chat}
        files[stale.free_name(folder, SUITE)] = suite_text(
            COMMENT, {"model": model} | calling | rule_keys(self.options), audits
        )
        write_files(folder, files)
