"""`lm serve`."""

import os
from typing import Annotated

from typer import Option

from lm.cli import reading
from lm.cli.process import show, typed_text
from lm.errors import Caution, log, tell
from lm.runtime.tuning import tune_for_inference
from lm.serving.listening import KEY_VARIABLE, listen


def serve(
    model: reading.ModelName,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. All but loopback need a key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", help=f"Clients must send this. By default, it is ${KEY_VARIABLE}."),
    ] = None,
    name: Annotated[
        str | None, Option(metavar="TEXT", help="What clients call the model; by default, MODEL.")
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(metavar="N", min=1, max=256, help="Answers at once (16 on a CPU, or else 64)."),
    ] = None,
    cache_tokens: Annotated[
        int | None,
        Option(metavar="N", min=128, help="How many tokens all running answers may hold."),
    ] = None,
    precision: reading.PrecisionOption = "auto",
) -> None:
    """Serve a model through OpenAI's interface, with a page for talking to it."""
    key = api_key if api_key is not None else os.environ.get(KEY_VARIABLE) or None
    listening = listen(host, port, key)
    with listening.socket:
        tune_for_inference()
        from lm.exchange.models import find_model
        from lm.inference.handle import stored_handle
        from lm.inference.loaded import load_model
        from lm.inference.prompting import prompting_for
        from lm.serving import server
        from lm.serving.service import Service

        stored = find_model(model)
        handle = stored_handle(stored)
        prompting_for(handle)  # It refuses a model that writes no text, before weights are read.
        names = [typed_text(name)] if name else [handle.full_name, stored.name, typed_text(model)]
        service = Service(load_model(stored, precision), names, batch_size, cache_tokens)
        log.info("Compiling for every size of prompt and batch.")
        service.warm_up()

        plan = service.worker.scheduler.plan
        log.info(
            "%s answers up to %d at once, with a context of %s tokens and a cache of %s.",
            service.name,
            plan.rows,
            f"{service.context:,}",
            f"{plan.slots:,}",
        )
        if not listening.is_local:
            tell([Caution("this is plain HTTP, so the network can read the key and the texts.")])
        server.serve(service, listening, key, lambda: show(f"Listening on {listening.url}"))
