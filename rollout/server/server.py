"""``Server``: what ``Engine.serve`` gives. A thread takes the steps of its one session."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from itertools import count
from threading import Event, Thread
from typing import TYPE_CHECKING, Any, Self

import torch

from rollout.engine.noise import prompt_seeds
from rollout.engine.options import Options
from rollout.engine.session import Session
from rollout.engine.snapshot import collect
from rollout.errors import OptionError, summarise
from rollout.internals.torch import release_idle_threads
from rollout.result import Rollouts, Stats, stats_since
from rollout.schema import checked, option
from rollout.server.call import Refusal
from rollout.server.episode import ServedEpisode

if TYPE_CHECKING:
    from rollout.server.http import Endpoint

_NOT_FOR_A_SERVER = """attention_mask n negative_prompts environment environment_timeout tools
max_tool_result_chars return_logits progress"""


@dataclass(kw_only=True)
class ServeOptions(Options):
    host: str = option("127.0.0.1", help="The address to listen on.")
    port: int = option(0, at_least=0, at_most=65535, help="By default, a free one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in (x for x in fields(self) if x.name in _NOT_FOR_A_SERVER.split()):
            if getattr(self, field.name) != field.default:
                raise OptionError(field.name, "is no option of a server")
        for name in ("max_new_tokens", "seed", "chat_template_kwargs"):
            if isinstance(getattr(self, name), list):
                raise OptionError(name, "must be one value for a server, and no list")


class Server:
    """Serves a model's live weights to agents, and returns their calls as rows to train on.

    Example::

        with engine.serve(max_new_tokens=4096) as server:
            episode = server.episode()
            client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
            client.chat.completions.create(model="policy", messages=messages)
            out = server.take([episode])
    """

    def __init__(self, session: Session, options: ServeOptions) -> None:
        self._session, self._options = session, options
        self._seeds = count(prompt_seeds(options.seed, 1)[0])
        self._stats_taken, self._stack = Stats(), ExitStack()
        self._endpoint: Endpoint | None = None
        self._driver: tuple[Thread, Event] | None = None
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        from rollout.server.http import Endpoint  # it is slow to import

        own = {x.name: getattr(self._options, x.name) for x in fields(Options)}
        with ExitStack() as stack:
            checker = stack.enter_context(self._session).checker
            self._endpoint = Endpoint(
                checker, Options(**own), self._options.host, self._options.port
            )
            stack.callback(self._endpoint.close)
            stack.callback(self._stop)
            self._start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
        if error[0] is None:
            self._open_endpoint("with")

    def episode(self, seed: int | None = None) -> ServedEpisode:
        """One attempt at one task, with a random key of its own."""
        release_idle_threads()  # the caller may have computed something since the last pause
        seed = next(self._seeds) if seed is None else checked("seed", seed, int)
        return self._open_endpoint("episode").open(seed, {})

    def take(self, episodes: Sequence[ServedEpisode]) -> Rollouts:
        """End these episodes, and return their rows in that order, each one's by its first call.

        ``episode_index`` is each row's place in ``episodes``. If it raises, none is ended.
        """
        endpoint = self._open_endpoint("take")
        episodes = checked("episodes", episodes, Sequence[Any])
        for index, episode in enumerate(episodes):
            is_open = isinstance(episode, ServedEpisode) and endpoint.is_open(episode)
            if not is_open or episode in episodes[:index]:
                problem = "is no open episode of this server, or stands twice"
                raise OptionError("episodes", f"(entry {index}) {problem}")
        records = enumerate(map(endpoint.end, episodes))
        rows = [replace(row, prompt_id=index) for index, each in records for row in each.rows]
        out = collect(rows, endpoint.prompter.form, self._session.model.policy.device)
        stats = replace(self._session.stats)
        out.stats, self._stats_taken = stats_since(self._stats_taken, stats), stats
        return replace(out, episode_index=out.prompt_index.clone())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which the weights may change. Calls wait, and go on under the new weights."""
        self._open_endpoint("paused")
        was_running = self._stop()
        try:
            with self._session.paused():
                yield
        finally:
            if was_running:
                self._start()

    def open_to_all(self, key: str | None) -> ServedEpisode:
        """For ``rollout serve``: its calls choose how they are sampled, and are not kept."""
        return self._open_endpoint("episode").open(None, {}, key)

    def wait(self) -> None:
        """Until a step fails."""
        if self._driver is not None:
            self._driver[0].join()

    def _open_endpoint(self, action: str) -> "Endpoint":
        if self._failure is not None:
            problem = f"the server has stopped, after {summarise(self._failure)}"
            raise RuntimeError(f"{action}: {problem}") from self._failure
        if self._endpoint is None:
            raise RuntimeError(f"{action}: a server runs only inside its with block")
        return self._endpoint

    def _start(self) -> None:
        """The thread gets the caller's autocast and device, which each thread has for itself."""
        endpoint = self._open_endpoint("with")
        device = self._session.model.policy.device
        stop = Event()
        dtype, casts = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        threads = torch.get_num_threads()
        release_idle_threads()

        def drive() -> None:
            try:
                torch.set_num_threads(threads)
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                with torch.autocast(device.type, dtype, casts):
                    while not stop.is_set():
                        endpoint.dispatcher.step(self._session)
            except BaseException as error:  # for the caller's thread to raise
                self._failure = error
                endpoint.refuse_all(Refusal(500, "server_error", f"The engine has failed: {error}"))

        self._driver = Thread(target=drive, daemon=True), stop
        self._driver[0].start()

    def _stop(self) -> bool:
        """Returns whether the thread was running."""
        driver, self._driver = self._driver, None
        if driver is not None:
            driver[1].set()
            driver[0].join()
        return driver is not None
