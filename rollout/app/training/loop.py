"""The training loop: steps, evaluations and checkpoints, until the run ends or is stopped."""

import ctypes
import platform
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torchtune.training
from torch import nn
from transformers import set_seed

from rollout import components
from rollout.app.config.training import FREE_KEYS, TrainConfig
from rollout.app.output import export, folder
from rollout.app.output.history import count_rows
from rollout.app.output.monitor import Monitor
from rollout.app.output.terminal import say
from rollout.app.training.setup import Assembly, Config, MakeAlgorithm
from rollout.app.training.signals import Signals, Stopped
from rollout.distributed import groups as ranks
from rollout.distributed.fsdp import Sharding
from rollout.train import checkpoint
from rollout.train.checkpoint import Checkpoints, Progress
from rollout.train.data import batch_at, derive_seed, fingerprint


def train(cfg: Config, make_algorithm: MakeAlgorithm[Config]) -> None:
    """Run ``cfg`` with the algorithm that ``make_algorithm(cfg, policy, loader)`` gives."""
    ranks.on_first(lambda: _inspect(cfg))
    parts = Assembly(cfg)
    lock = folder.locked(cfg.folder) if ranks.rank() == 0 else nullcontext()
    with lock, Signals().installed() as signals:
        run = Run(cfg, parts, make_algorithm, ranks.on_first(lambda: _begin(cfg)), signals)
        with closing(run.monitor) if ranks.rank() == 0 else nullcontext():
            run.loop()
            run.finish()


class Run:
    """Every rank runs it. The first alone writes to ``output_dir``, and has a monitor."""

    def __init__(
        self,
        cfg: TrainConfig,
        parts: Assembly,
        make_algorithm: MakeAlgorithm[Any],
        last: Path | None,
        signals: Signals,
    ) -> None:
        self.cfg, self.parts, self.signals, self.seed = cfg, parts, signals, int(cfg.seed or 0)
        if cfg.cudnn_deterministic_mode is not None:
            torchtune.training.set_seed(0, cfg.cudnn_deterministic_mode)
        self._reseed("load")
        self.trainer = parts.load(make_algorithm)
        self.fingerprint = fingerprint(parts.examples)
        ranks.require_equal("the dataset's tokens", (self.fingerprint, fingerprint(parts.held_out)))
        self.step = self.saved_step = self._resume(last) if last else 0
        self._changes = 0  # the updater's, at the end of the last whole step
        if parts.loader.device.type == "cpu":
            _keep_freed_memory()
        self._announce()
        if ranks.rank() == 0:
            self.monitor = Monitor(cfg, self.step, parts.loader.device)

    def loop(self) -> None:
        cfg = self.cfg
        try:
            with self._profiler() as profiler:
                while self.step < cfg.steps and not ranks.on_first(self._is_past_max_kl):
                    if self.step == 0 or _is_due(self.step, cfg.eval.every_n_steps):
                        self._evaluate()
                    self._take_step()
                    if _is_due(self.step, cfg.save_every_n_steps):
                        self._save()
                    if profiler:
                        profiler.step()
        except BaseException as error:  # a signal, or a failed reward
            can_gather = ranks.count() == 1 or (isinstance(error, Stopped) and error.together)
            if can_gather and self.trainer.updater.changes == self._changes:
                self._save()
            raise
        self._save()
        self._evaluate()

    def finish(self) -> None:
        cfg, parts = self.cfg, self.parts
        policy: nn.Module | None = parts.policy
        if sharding := Sharding(parts.policy):
            policy = sharding.whole_copy(keep=ranks.rank() == 0)
        if policy is None:
            return
        export.export(policy, parts.tokenizer, self._checkpointer, cfg.folder / "policy")
        self.monitor.finish()
        say(f"The policy is in {cfg.folder / 'policy'}")
        if self._is_past_max_kl():
            kl = self.monitor.metrics.rows[-1]["kl"]
            print(f"Stopped at step {self.step}: its KL of {kl:.3g} is above max_kl={cfg.max_kl}")

    def _take_step(self) -> None:
        cfg, seed = self.cfg, self._reseed("step", self.step)
        order = self.seed if cfg.shuffle else None
        batch = batch_at(self.parts.examples, self.step, cfg.batch_size, order)
        experience = self.trainer.collect(batch, cfg.n, seed, learn=True)
        with self.signals.held():
            metrics = self.trainer.learn(experience, seed)
            if self.step == 0:  # so that a state that cannot be saved fails now
                checkpoint.encode_optimizer(self.trainer.updater)
            if ranks.rank() == 0:
                self.monitor.add_step(self.step + 1, metrics, experience)
            self.step, self._changes = self.step + 1, self.trainer.updater.changes

    def _evaluate(self) -> None:
        """Always with the same random numbers, so that only the policy differs."""
        done = ranks.on_first(lambda: [row["step"] for row in self.monitor.evaluations.rows])
        if self.parts.held_out and self.step not in done:
            seed = self._reseed("evaluate")
            experience = self.trainer.collect(self.parts.held_out, 1, seed, learn=False)
            ranks.on_first(lambda: self.monitor.add_evaluation(self.step, experience))

    def _save(self) -> None:
        if self.step > self.saved_step:
            with self.signals.held():
                self.saved_step = self.step  # a save that fails is not tried again
                progress = Progress(self.step, self.seed, self.fingerprint)
                keep = self.cfg.keep_checkpoints
                _checkpoints(self.cfg).save(progress, self.trainer.updater, keep=keep)

    def _resume(self, path: Path) -> int:
        if not path.exists():
            raise ValueError(f"cannot resume: every machine must be able to read {path}")
        progress = checkpoint.read_progress(path)
        if progress.prompts != self.fingerprint:
            raise ValueError(f"cannot resume: the dataset's prompts are not those of {path}")
        checkpoint.load(path, self.trainer.updater)
        ranks.on_first(self.cfg.save)
        say(f"Resuming from {path}")
        if progress.step >= self.cfg.steps:
            say(f"It has done {progress.step} steps already. To train on, raise max_steps.")
        return progress.step

    def _is_past_max_kl(self) -> bool:
        limit, rows = self.cfg.max_kl, self.monitor.metrics.rows
        return limit is not None and bool(rows) and rows[-1]["kl"] > limit

    def _reseed(self, *purpose: str | int) -> int:
        """The global generators too, from which each rank's rewards and optimizer may draw."""
        seed = derive_seed(self.seed, *purpose)
        set_seed((seed + ranks.rank() * (purpose != ("load",))) % 2**32)
        return seed

    def _profiler(self) -> Any:
        if not (node := self.cfg.profiler_node()).get("enabled") or ranks.rank() > 0:
            return nullcontext()
        return components.build("profiler", node, output_dir=str(self.cfg.folder / "profile"))[0]

    @property
    def _checkpointer(self) -> Any:
        return self.parts.loader.checkpointers.get("checkpointer")

    def _announce(self) -> None:
        cfg, parts = self.cfg, self.parts
        if ignored := cfg.without_effect():
            say(f"These keys have no effect here: {', '.join(ignored)}")
        if not export.can_export(parts.policy, self._checkpointer):
            say("The policy has no transformers config, so it will be saved in torchtune's format")
        trained = sum(weight.numel() for weight in self.trainer.updater.weights.values())
        sharded = f", sharded over {ranks.count()} processes" * (ranks.count() > 1)
        say(
            f"{cfg.steps} steps of {cfg.batch_size} prompts x {cfg.n} samples, from "
            f"{len(parts.examples)} prompts with {len(parts.held_out)} more held out. Training "
            f"{trained:,} weights on {parts.loader.device}, {cfg.dtype}{sharded}. Writing to "
            f"{cfg.folder}"
        )


def _begin(cfg: TrainConfig) -> Path | None:
    """``_inspect`` again, now that no other run can be here, and mark the folder as this run's."""
    if not (last := _inspect(cfg)):
        (cfg.folder / "metrics.jsonl").touch()
        cfg.save()
        if cfg.resume_from_checkpoint:
            say("The run ended before its first checkpoint, so it starts again")
    return last


def _inspect(cfg: TrainConfig) -> Path | None:
    """Refuse a folder that this run must not write to. Returns the checkpoint to resume from."""
    results = [cfg.folder / name for name in ("metrics.jsonl", "checkpoints", "policy")]
    folder.require_usable(*results, resume=cfg.resume_from_checkpoint)
    saved, steps = _checkpoints(cfg).saved(), count_rows(results[0])
    if saved:
        checkpoint.read_progress(saved[-1])
    elif any(results[2].glob("*")) or steps > (cfg.save_every_n_steps or steps):
        raise ValueError(
            f"cannot resume: there is no checkpoint in {results[1]}, and starting again would "
            "replace the results beside it. Choose another output_dir."
        )
    if saved or steps:
        cfg.require_as_saved(free=FREE_KEYS)
    return saved[-1] if saved else None


def _checkpoints(cfg: TrainConfig) -> Checkpoints:
    return Checkpoints(cfg.folder / "checkpoints")


def _keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each step would fault gigabytes in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
