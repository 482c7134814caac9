"""lorakit serve: models behind OpenAI's API."""

import logging
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from lorakit.commands import command
from lorakit.commands.load import Asking, asked_as, opened
from lorakit.errors import UserError
from lorakit.recipe import Device, ModelSection, Quantize
from lorakit.results import ServeResult
from lorakit.serving.address import is_loopback, listen

if TYPE_CHECKING:
    from lorakit.adapter.open import SavedModel

logger = logging.getLogger(__name__)


@command
def serve(
    models: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    base: bool | None = None,
    answers: Asking = "auto",
    quantize: Quantize = "auto",
    device: Device = "auto",
    trust_remote_code: bool = False,
) -> ServeResult:
    """Answer requests in OpenAI's API, and on a page, until Ctrl-C.

    Args:
        models: Adapters' folders, models' folders or Hub ids. A model's id is its folder's name.
        host: The address to listen on. Any that other computers can reach needs a key.
        port: The port to listen on. 0 takes a free one.
        api_key: What clients must send. Default: the variable LORAKIT_API_KEY, which `ps` does not show.
        base: false leaves out the adapters' bases, which are served too, to compare with.
        answers: auto holds a model to the labels or the JSON of its training. text lets it write freely.
        quantize: none is exact. auto is int8 on a CPU and 16 bits on a GPU, where that is faster and close.
        device: auto takes cuda, or else the CPU; a Mac takes mps if that is faster.
        trust_remote_code: Let the models run their own code, or load from a pickle.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError('Serving needs an extra. Run: pip install "lorakit[serve]"')
    key = os.environ.get("LORAKIT_API_KEY") if api_key is None else api_key
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise UserError("The API key is empty, or has spaces or characters beyond ASCII. Choose another.")
    if not (key or is_loopback(host)):
        raise UserError(f"Others could reach --host {host}, so it needs a key. Set LORAKIT_API_KEY.")
    names = _by_id([models] if isinstance(models, str | os.PathLike) else models)
    listen(host, port).close()  # A port in use is better known before the long load.

    from lorakit.model.load import choose_device, load_on_one_base
    from lorakit.serving.models import ServedModel
    from lorakit.serving.server import Server

    saved = {id_: opened(name, trust_remote_code) for id_, name in names.items()}
    base_ids = {
        id_: _base_id(model, saved, base is not False) for id_, model in [*saved.items()] if model.lora
    }
    logger.info(f"Loading {', '.join(saved)}.")
    where, served = choose_device(device, quantize), {}
    loaded = load_on_one_base([model.spec(where) for model in saved.values()], quantize)
    for (id_, model), weights in zip(saved.items(), loaded, strict=True):
        served[id_] = ServedModel(model, weights, asked_as(model, answers), base_ids.get(id_))
        served[id_].warm_up()

    server = Server(served, listener := listen(host, port), key)
    with listener, suppress(KeyboardInterrupt), ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # Service managers stop it with SIGTERM.
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            undo.callback(signal.signal, signal.SIGTERM, before)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        logger.info(f"Try them at {url}/. OpenAI's API is at {url}/v1. Ctrl-C stops.")
        server.run()
    return ServeResult(requests=server.requests)


def _by_id(models: Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in (os.fspath(model) for model in models):
        id_ = Path(os.path.abspath(name)).name  # noqa: PTH100 (resolve would take a link's target)
        if names.setdefault(id_, name) != name:
            raise UserError(f"{names[id_]} and {name} would both have the id {id_}. Rename one folder.")
    if not names:
        raise UserError("Name at least one model, as in `lorakit serve adapters/tickets`.")
    return names


def _base_id(adapter: "SavedModel", saved: dict[str, "SavedModel"], add: bool) -> str:
    """Adds the base to `saved`, if that is wanted and it is not there yet."""
    from lorakit.adapter.open import open_saved

    files = adapter.source
    for id_, other in saved.items():
        if other.folder.samefile(files.folder):
            return id_
    id_ = Path(files.name).name
    while id_ in saved:
        id_ += "-base"
    if add:
        trusted = files.trust_remote_code
        saved[id_] = open_saved(
            ModelSection(name=files.name, revision=files.revision, trust_remote_code=trusted)
        )
    return id_
