"""``rollout serve``: a saved policy behind the chat APIs."""

import os
import shlex
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from rollout.api import Engine
from rollout.config.components import COMPONENT
from rollout.config.loader import Loader, ModelSource
from rollout.config.tokenizer import build_tokenizer
from rollout.errors import InputError
from rollout.terminal import say

KEY_VARIABLE = "ROLLOUT_API_KEY"


def serve(args: Namespace) -> None:
    name = os.path.expanduser(args.model)
    node = {COMPONENT: "rollout.hub.tokenizer", "name": name}
    tokenizer = build_tokenizer(node, args.chat_template, "MODEL")
    if not tokenizer.chat_template:
        raise InputError(f"{name} has no chat template. Give one with --chat-template.")
    source = ModelSource("MODEL", {COMPONENT: "rollout.hub.transformers_model", "name": name}, None)
    engine = Engine(Loader(args.device, args.dtype, Path()).load(source), tokenizer=tokenizer)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with (
        suppress(KeyboardInterrupt),
        engine.serve(max_new_tokens=args.max_new_tokens, host=args.host, port=args.port) as server,
        NamedTemporaryFile("w", prefix="rollout-", suffix=".env") as file,  # for its owner alone
    ):
        episode = server.open_to_all(os.environ.get(KEY_VARIABLE))
        file.writelines(f"export {key}={shlex.quote(x)}\n" for key, x in episode.env.items())
        file.flush()
        say(f"Serving {name} at {episode.base_url}")
        say(f"For its URL and its key in another shell: . {shlex.quote(file.name)}")
        server.wait()
