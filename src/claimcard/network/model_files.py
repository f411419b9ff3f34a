"""Finding a Hugging Face model's files, on the Hub or in a folder, and explaining why they cannot be read."""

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

CONFIG_FILES = ("config.json", "adapter_config.json")


@dataclass(frozen=True)
class Origin:
    """The source of a model's files: a Hugging Face name with the commit that was loaded, or a folder."""

    name: str
    commit: str | None = None

    @classmethod
    def of_file(cls, name: str, file: str | None) -> "Origin":
        """Create an origin from a downloaded file, whose path in the download cache contains the commit."""
        from transformers.utils import extract_commit_hash

        return cls(name, extract_commit_hash(file, None))

    def json_file(self, name: str) -> dict[str, Any]:
        """Read one of the model's JSON files. Return an empty dict if it does not exist."""
        from transformers.utils import cached_file

        options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        with wrap_load_errors(f"{name} of", self.name, "Save the model again."):
            path = cached_file(self.name, name, revision=self.commit, **options)
            return json.loads(Path(path).read_bytes()) if path else {}

    def has_any_file(self, files: Iterable[str]) -> bool:
        from transformers.utils import cached_file

        # The folder that the model was loaded from may have been deleted since.
        if _is_path(self.name) and not Path(self.name).is_dir():
            return False
        with wrap_load_errors("files of", self.name, "Pass a Subject that has its tokenizer or its preprocess."):
            options = {"revision": self.commit, "_raise_exceptions_for_missing_entries": False}
            return any(cached_file(self.name, file, **options) for file in files)


def check_local_path(name: str) -> None:
    """Reject a path that contains no model. The loaders would misreport it as a bad Hugging Face name."""
    path = Path(name)
    if path.is_file():
        raise InputError(
            f"{name!r} is a file. Give the folder that contains config.json and the safetensors weights. For a custom "
            "model, write a function that builds it, and pass that as file.py:function."
        )
    if path.is_dir() and not _contains_model(path):
        inside = [str(child) for child in sorted(path.iterdir()) if _contains_model(child)]
        remedy = f"Did you mean {listing(inside)}?" if inside else "Save a model there with save_pretrained."
        raise InputError(f"The folder {name!r} has no config.json, so it contains no model. {remedy}")
    if not path.is_dir() and _is_path(name):
        remedy = (
            _suggest_folders(path) or "Give a Hugging Face name, the path of a model's folder, or file.py:function."
        )
        raise InputError(f"The folder {name!r} does not exist. {remedy}")


@contextmanager
def wrap_load_errors(what: str, name: str, remedy: str, revision: str | None = None) -> Iterator[Any]:
    """Yield the transformers module, and convert any error from its loaders into a message that names the cause."""
    with torch_required():
        import transformers

    had_progress_bars = transformers.logging.is_progress_bar_enabled()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except SystemExit as error:
        raise ModelError(f"The code of {name!r} called sys.exit({error.code!r}). Remove that call.") from error
    except Exception as error:  # The loaders raise many unrelated types for a wrong name or a damaged file.
        message = _hub_error_message(error, name, revision)
        raise InputError(message or f"Cannot load the {what} {name!r} ({first_line(error)}). {remedy}") from error
    finally:
        if had_progress_bars:
            transformers.logging.enable_progress_bar()


def _hub_error_message(error: BaseException | None, name: str, revision: str | None) -> str | None:
    """Explain a Hub error, or return None. transformers wraps these in an OSError, so the causes are searched."""
    from huggingface_hub import errors

    while error is not None:
        if isinstance(error, errors.GatedRepoError):
            return (
                f"The model {name!r} is gated: its owners must grant you access. Ask for it at "
                f"https://huggingface.co/{name}, and log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"The model {name!r} has no revision {revision!r}. Give one of its branches, tags or commits."
        hint = _suggest_folders(Path(name)) or "Check the spelling."
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"The folder {name!r} does not exist, and Hugging Face has no model of that name. {hint} "
                "For a private model, log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.LocalEntryNotFoundError):
            wanted = f"that name at revision {revision!r}" if revision else "that name"
            return (
                f"The folder {name!r} does not exist, and no model of {wanted} has been downloaded. {hint} If it is "
                "a Hugging Face name, the Hub could not be reached: check the connection, and HF_HUB_OFFLINE."
            )
        if isinstance(error, errors.HfHubHTTPError):
            return f"The folder {name!r} does not exist, and the Hub refused that name ({first_line(error)}). {hint}"
        error = error.__cause__
    return None


def _is_path(name: str) -> bool:
    """Whether `name` is invalid as a Hugging Face name, which has the form `model` or `owner/model`."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError:
        return True
    return False


def _contains_model(folder: Path) -> bool:
    return any(os.access(folder / file, os.F_OK) for file in CONFIG_FILES)


def _suggest_folders(path: Path) -> str:
    """Suggest folders spelled like the first missing component of the path. Empty if there are none."""
    missing = next((part for part in (*reversed(path.parents), path) if not os.access(part, os.F_OK)), path)
    folders = [folder.name for folder in missing.parent.glob("*/")]
    rest = path.relative_to(missing)
    close = [str(missing.parent / name / rest) for name in get_close_matches(missing.name, folders)]
    return f"Did you mean {listing(close)}?" if close else ""
