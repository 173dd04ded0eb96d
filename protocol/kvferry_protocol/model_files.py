"""Finds a model's files in a folder or on the hub. Only safetensors, configs and tokenizer files are downloaded."""

from __future__ import annotations

import os
from hashlib import sha256
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import ModelSettings

_TEXT_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


def model_folder(settings: ModelSettings, *, weights: bool) -> Path:
    """The folder that holds the model, downloaded first if need be, with progress bars on a terminal."""
    folder = Path(os.path.expanduser(settings.model))
    if not folder.is_dir():
        folder = _download(settings, weights)
    if not (folder / "config.json").is_file():
        raise SetupError(f"{settings.model} has no config.json; give a model in Hugging Face's format")
    return folder


def text_digest(folder: Path) -> str:
    """Names the tokenizer and chat template, so that a prompt goes only to the model that it was tokenized for."""
    paths = [folder / name for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")]
    contents = b"".join(path.read_bytes() for path in paths if path.is_file())
    return sha256(contents).hexdigest() if contents else ""


def has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return (folder / "chat_template.jinja").is_file() or (
        config.is_file() and b'"chat_template"' in config.read_bytes()
    )


def _download(settings: ModelSettings, weights: bool) -> Path:
    name = settings.model
    constants.HF_HUB_DISABLE_TELEMETRY = True  # it would download more than the model, and tell of this machine
    try:
        return Path(
            snapshot_download(
                name,
                revision=settings.revision,
                allow_patterns=[*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES,
                ignore_patterns=["*/*"],
            )
        )
    except GatedRepoError as error:
        raise SetupError(f"{name} is gated; accept its terms on the hub and set HF_TOKEN") from error
    except RevisionNotFoundError as error:
        raise SetupError(f"{name} has no revision {settings.revision!r}") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise SetupError(
            f"{name!r} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN if it is private"
        ) from error
    except OSError as error:
        raise SetupError(f"could not download {name}: {error}") from error
