"""The files of a model on the Hugging Face hub, or of a folder like it: configs and safetensors alone."""

import json
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from plsc.checkpoint.files import Tensors
from plsc.convert.from_torch import read_weights, refuse_lfs_pointer
from plsc.errors import UserError
from plsc.importing import require_extra

PREFIX = "hf:"
CONFIG = "config.json"
PROCESSOR = "preprocessor_config.json"
_WEIGHTS = "model.safetensors"
_SHARDS = "model-*-of-*.safetensors"


def is_on_the_hub(path: Path) -> bool:
    return str(path).startswith(PREFIX)


class _Bar(tqdm):
    """A progress bar that shows only on a terminal."""

    def __init__(self, *arguments: Any, name: str = "", **keywords: Any) -> None:
        keywords.update(disable=None, leave=False)
        super().__init__(*arguments, **keywords)


def download(path: Path, weights: bool) -> Path:
    """The folder in the hub's cache that holds the configs of `hf:OWNER/NAME`, and the weights if asked."""
    require_extra("hub", "huggingface_hub")
    from huggingface_hub import constants, errors, model_info, snapshot_download

    name, _, revision = path.as_posix().removeprefix(PREFIX).partition("@")
    logging.getLogger("httpx").setLevel(logging.WARNING)  # Paddle has the root logger print INFO.
    wanted = [CONFIG, PROCESSOR]
    if weights:
        wanted += [_WEIGHTS, _SHARDS]
    fetch = partial(
        snapshot_download, name, revision=revision or None, allow_patterns=wanted, tqdm_class=_Bar
    )
    try:
        # `snapshot_download` asks the same first, but would wait for ever if the hub stays silent.
        model_info(name, revision=revision or None, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(fetch())
    except errors.HFValidationError:
        raise UserError(f"{path} is not a valid model name: write it as hf:OWNER/NAME") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{path}: the model {name} has no revision {revision or 'main'}") from None
    except Exception as error:  # The hub's client does not wrap the errors of its HTTP library.
        cause = error.__cause__ or error
    with suppress(OSError):
        folder = Path(fetch(local_files_only=True))
        if (folder / CONFIG).exists() and (not weights or any(folder.glob("*.safetensors"))):
            return folder
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status in (401, 403, 404):
        raise UserError(
            f"{path}: the hub has no such model, or none that you may read (status {status}); check the "
            "name, and run `hf auth login` for a private or gated one"
        )
    words = " ".join(str(cause).split()) or type(cause).__name__
    raise UserError(f"{path} is not in the cache, and cannot be downloaded: {words:.200}")


def read_json(file: Path) -> dict[str, Any]:
    """The file's content, or an empty dict if there is no such file."""
    try:
        content = json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} is not a model's config: it holds a {type(content).__name__}")
    return content


def read_tensors(path: Path) -> Tensors:
    """The tensors of a safetensors file, or of such files in a folder."""
    files = [path] if path.is_file() else list(path.glob(_WEIGHTS))
    if not files:
        files = sorted(path.glob(_SHARDS))
    if not files:
        raise UserError(f"it has no {_WEIGHTS}, and no other form of its weights is read")
    for file in files:
        refuse_lfs_pointer(file)
    return {name: values for file in files for name, values in read_weights(file).items()}
