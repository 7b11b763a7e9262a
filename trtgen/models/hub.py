"""Fetching a model's files from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtgen.errors import TrtgenError


def fetch(model: str, patterns: Sequence[str]) -> Path:
    """Download the matching files of ID or ID@REVISION. Return their folder, named by commit."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Shows only bytes that are being downloaded, so files from the cache leave no trace."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})  # type: ignore[no-untyped-call]

        def display(self, *arguments: Any, **options: Any) -> Any:
            return self.unit == "B" and self.total and super().display(*arguments, **options)

    hub_id, _, revision = model.partition("@")
    # The hub's "*" also matches in subfolders, so they are ignored unless a pattern names one.
    nested = any("/" in pattern for pattern in patterns)
    try:
        folder = snapshot_download(
            hub_id,
            revision=revision or None,
            allow_patterns=list(patterns),
            ignore_patterns=None if nested else "*/*",
            tqdm_class=Bar,
        )
    except errors.HFValidationError as error:  # No hub id has this form, so a path is meant.
        raise TrtgenError(_missing_path(model)) from error
    except errors.GatedRepoError as error:
        raise TrtgenError(
            f"{hub_id} is gated. Accept its terms on its page of the Hugging Face hub, and then "
            "run `hf auth login` or set HF_TOKEN."
        ) from error
    # The hub's client, its HTTP library and Xet share no narrower class.
    except Exception as error:
        parent = Path(model).parent
        if parent.name and parent.is_dir():  # As in engines/gpt2, which could be a hub id too.
            raise TrtgenError(
                f"{_missing_path(model)} Nor could the hub provide {model!r}: "
                f"{type(error).__name__}."
            ) from error
        raise TrtgenError(
            f"{model!r} is not a folder, and could not be fetched from the hub: "
            f"{type(error).__name__}: {error}"
        ) from error
    return Path(folder)


def _missing_path(name: str) -> str:
    path = Path(name).expanduser().absolute()
    if path.exists():
        return f"The path {path} is not a folder."
    return f"The path {path} does not exist."
