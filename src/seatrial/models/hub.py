"""Gets a model's files from Hugging Face. Only the files that are named are fetched, and none of them is code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seatrial.core.errors import UsageError
from seatrial.models.safetensors_file import INDEX, shard_names

HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")


@contextmanager
def hub_errors(name: str, what: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise UsageError(f"{name} is gated. Accept its terms on huggingface.co, and run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise UsageError(f"{name} is neither a folder here nor a model on Hugging Face that you can see.") from error
    except UsageError:
        raise
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(f"cannot get {what} of {name} from Hugging Face: {reason}") from error


def download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    with hub_errors(name, file):
        return Path(hf_hub_download(name, file))


def download_weights(name: str) -> Path:
    """The folder that then holds the model's config, its safetensors and its tokenizer."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    unreached = []

    def if_there(file: str) -> Path | None:
        """With the hub out of reach, the cache may still hold all that is needed."""
        try:
            return download(name, file)
        except UsageError as error:
            if isinstance(error.__cause__, LocalEntryNotFoundError):
                unreached.append(error)
            elif not isinstance(error.__cause__, EntryNotFoundError):
                raise
        return None

    folder = download(name, "config.json").parent
    if not if_there("model.safetensors"):
        if (index := if_there(INDEX)) is None:
            absent = UsageError(f"{name} has neither model.safetensors nor {INDEX}. Pickled weights are not loaded.")
            raise next(iter(unreached), absent)
        for shard in shard_names(index):
            download(name, shard)
    if_there("tokenizer.json")
    return folder
