"""Where a Hugging Face model's files come from, and why they could not be had."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from claimcard.core.errors import InputError, ModelError, first_line, listing, torch_required

CONFIGURATIONS = ("config.json", "adapter_config.json")


@dataclass(frozen=True)
class Origin:
    """A Hugging Face name with the commit that was read, or a folder."""

    name: str
    commit: str | None = None

    @classmethod
    def of_file(cls, name: str, file: str | None) -> "Origin":
        """From one file that was fetched, whose place in the download cache tells its commit."""
        from transformers.utils import extract_commit_hash

        return cls(name, extract_commit_hash(file, None))

    def json_file(self, name: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        from transformers.utils import cached_file

        options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        with loading(f"{name} of", self.name, "Save the model again."):
            path = cached_file(self.name, name, revision=self.commit, **options)
            return json.loads(Path(path).read_bytes()) if path else {}

    def holds_any(self, files: Iterable[str]) -> bool:
        from transformers.utils import cached_file

        # A model remembers the folder that it was loaded from, which may since have gone.
        if _is_path(self.name) and not Path(self.name).is_dir():
            return False
        with loading("files of", self.name, "Pass a Subject that has its tokenizer or its preprocess."):
            options = {"revision": self.commit, "_raise_exceptions_for_missing_entries": False}
            return any(cached_file(self.name, file, **options) for file in files)


def check_local(name: str) -> None:
    """Refuse a path that holds no model. The loaders would take it for a Hugging Face name, and complain of that."""
    path = Path(name)
    if path.is_file():
        raise InputError(
            f"{name!r} is a file. Give the folder that holds config.json and the safetensors weights. "
            "For a model of your own, write a function that builds it, and name that as file.py:function."
        )
    if path.is_dir() and not _holds_a_model(path):
        inside = [str(child) for child in sorted(path.iterdir()) if _holds_a_model(child)]
        remedy = f"Did you mean {listing(inside)}?" if inside else "Save a model there with save_pretrained."
        raise InputError(f"The folder {name!r} has no config.json, so it holds no model. {remedy}")
    if not path.is_dir() and _is_path(name):
        remedy = (
            _similar_folders(path) or "Give a Hugging Face name, the path of a model's folder, or file.py:function."
        )
        raise InputError(f"The folder {name!r} does not exist. {remedy}")


@contextmanager
def loading(what: str, name: str, remedy: str, revision: str | None = None) -> Iterator[Any]:
    """Gives the transformers module, and turns whatever its loaders raise into a message with the cause."""
    with torch_required():
        import transformers

    bars = transformers.logging.is_progress_bar_enabled()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except SystemExit as error:
        raise ModelError(f"The code of {name!r} called sys.exit({error.code!r}). Take that call out.") from error
    except Exception as error:  # The loaders raise a dozen unrelated types for a wrong name or a damaged file.
        message = _refusal_by_the_hub(error, name, revision)
        raise InputError(message or f"Cannot load the {what} {name!r} ({first_line(error)}). {remedy}") from error
    finally:
        if bars:
            transformers.logging.enable_progress_bar()


def _refusal_by_the_hub(error: BaseException | None, name: str, revision: str | None) -> str | None:
    """transformers wraps the Hub's errors in an OSError of its own, so the cause is looked for behind it."""
    from huggingface_hub import errors

    while error is not None:
        if isinstance(error, errors.GatedRepoError):
            return (
                f"The model {name!r} is gated: its owners must grant you access. Ask for it at "
                f"https://huggingface.co/{name}, and log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"The model {name!r} has no revision {revision!r}. Give one of its branches, tags or commits."
        check = _similar_folders(Path(name)) or "Check the spelling."
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"The folder {name!r} does not exist, and Hugging Face has no model of that name. {check} "
                "For a private model, log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.LocalEntryNotFoundError):
            wanted = f"that name at revision {revision!r}" if revision else "that name"
            return (
                f"The folder {name!r} does not exist, and no model of {wanted} has been downloaded. {check} If it is "
                "a Hugging Face name, the Hub could not be reached: check the connection, and HF_HUB_OFFLINE."
            )
        if isinstance(error, errors.HfHubHTTPError):
            return f"The folder {name!r} does not exist, and the Hub refused that name ({first_line(error)}). {check}"
        error = error.__cause__
    return None


def _is_path(name: str) -> bool:
    """Whether this cannot be a Hugging Face name, which is `model` or `owner/model`."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError:
        return True
    return False


def _holds_a_model(folder: Path) -> bool:
    return any(os.access(folder / file, os.F_OK) for file in CONFIGURATIONS)


def _similar_folders(path: Path) -> str:
    """A sentence that offers folders spelled like the first part of the path that is missing. Empty if none is."""
    missing = next((part for part in (*reversed(path.parents), path) if not os.access(part, os.F_OK)), path)
    folders = [folder.name for folder in missing.parent.glob("*/")]
    rest = path.relative_to(missing)
    close = [str(missing.parent / name / rest) for name in get_close_matches(missing.name, folders)]
    return f"Did you mean {listing(close)}?" if close else ""
