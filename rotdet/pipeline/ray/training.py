"""Calls ``train()`` on the workers of Ray Train. Import this only inside ``open_ray_session``."""

import contextlib
import io
import os
import signal
import threading
import time
import uuid
from dataclasses import replace
from typing import Any

import ray
import ray.train
import torch
from ray.exceptions import RayError
from ray.train.torch import TorchTrainer, get_device
from ray.train.v2.api.config import FailureConfig
from ray.util.queue import Queue

from rotdet.api.runs import Run
from rotdet.api.training import ReportCallback, train
from rotdet.pipeline.ray.connection import get_node_options
from rotdet.pipeline.ray.rendezvous import RendezvousConfig
from rotdet.pipeline.ray.session import Session
from rotdet.pipeline.resources import WorkerResources
from rotdet.training.stopping import TrainingStopped, install_sigterm_handler, stop_requested
from rotdet.utils.errors import InputError
from rotdet.utils.logging import log_message
from rotdet.utils.storage import StorageError

_POLL_SECONDS, _STOP_TIMEOUT_SECONDS = 0.3, 100


class _ReportForwarder(ray.train.UserCallback):
    """Runs in Ray Train's controller, and passes the first worker's reports to the driver."""

    def __init__(self, events: Queue) -> None:
        self.events = events

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        self.events.put(metrics[0]["rows"])


class _MessageForwarder(io.TextIOBase):
    """Passes a worker's messages to the driver. Ray's log forwarding would mix its own into them."""

    def __init__(self, events: Queue) -> None:
        self.events = events

    def write(self, text: str) -> int:
        if text.strip():
            self.events.put(text.strip())
        return len(text)


def _run_worker(config: dict[str, Any]) -> None:
    """If this raises, Ray Train restarts all workers, which also releases those that wait for the failed one."""
    events, stop_signals, run = config["events"], config["stop_signals"], config["run"]

    def wait_for_stop_signal() -> None:
        with contextlib.suppress(RayError):
            while stop_signals.empty():
                time.sleep(1)
        stop_requested.set()

    if not stop_signals.empty():
        return
    threading.Thread(target=wait_for_stop_signal, daemon=True).start()
    if get_device().type == "cuda":
        torch.cuda.set_device(get_device())
    try:
        with contextlib.redirect_stderr(_MessageForwarder(events)):
            run = replace(run, workspace=config["session"].localize_workspace(run.workspace))
            train(run, on_report=lambda rows: ray.train.report({"rows": rows}), save_weights=False)
    except TrainingStopped as stop:
        if stop_signals.empty():  # a node is shutting down, and the run continues without it
            raise RuntimeError(str(stop)) from None
    except Exception as error:
        # A retry helps only with storage, and with a lost peer, for which torch has no exception class.
        has_peers = ray.train.get_context().get_world_size() > 1
        is_transient = isinstance(error, StorageError) or (isinstance(error, RuntimeError) and has_peers)
        if is_transient:
            events.put(f"a worker will restart after: {str(error).splitlines()[0][:200]}")
        else:
            events.put(error)
            stop_signals.put(True)
        if is_transient or has_peers:
            raise


class _EventListener(threading.Thread):
    """Runs in the driver: handles the workers' rows, messages and errors, and forwards a stop request to them."""

    def __init__(self, on_report: ReportCallback) -> None:
        super().__init__(daemon=True)
        options = get_node_options(ray.get_runtime_context().get_node_id())  # there the queues outlast any worker
        self.events, self.stop_signals = Queue(actor_options=options), Queue(actor_options=options)
        self.on_report, self.finished, self.errors = on_report, threading.Event(), list[Exception]()

    def run(self) -> None:
        is_last_poll, seconds_since_stop = False, 0.0
        while not is_last_poll:
            is_last_poll = self.finished.wait(_POLL_SECONDS)
            with contextlib.suppress(RayError):  # Ctrl-C ends the queues' processes too
                if stop_requested.is_set() and self.stop_signals.empty():
                    self.stop_signals.put(True)
                for event in self.events.get_nowait_batch(self.events.size()):
                    if isinstance(event, Exception):
                        self.errors.append(event)
                    else:
                        log_message(event) if isinstance(event, str) else self.on_report(event)
            seconds_since_stop += _POLL_SECONDS * stop_requested.is_set()
            if seconds_since_stop > _STOP_TIMEOUT_SECONDS:  # workers that still wait for a node will never answer
                os.kill(os.getpid(), signal.SIGINT)
                seconds_since_stop = 0


def train_on_ray(run: Run, resources: WorkerResources, session: Session, on_report: ReportCallback) -> None:
    """Complete the run on run.workers workers. on_report is called here, in the driver."""
    settings, listener = run.workspace.params.run, _EventListener(on_report)
    install_sigterm_handler()
    listener.start()
    trainer = TorchTrainer(
        _run_worker,
        train_loop_config={
            "run": run,
            "events": listener.events,
            "stop_signals": listener.stop_signals,
            "session": session,
        },
        torch_config=RendezvousConfig(directory=None if session.on_cluster else str(session.temporary_directory)),
        scaling_config=ray.train.ScalingConfig(
            num_workers=settings.workers, use_gpu=resources.gpus > 0, resources_per_worker={"CPU": resources.cpus}
        ),
        # The run keeps its own checkpoints, so that it can also resume without Ray.
        run_config=ray.train.RunConfig(
            name=uuid.uuid4().hex,
            storage_path=str(session.temporary_directory),
            callbacks=[_ReportForwarder(listener.events)],  # type: ignore[list-item]
            failure_config=FailureConfig(
                max_failures=settings.restarts, controller_failure_limit=-1 if session.on_cluster else 2
            ),
        ),
    )
    try:
        trainer.fit()
    except ray.train.TrainingFailedError as failure:
        cause = str(failure).strip().splitlines()[-1]
        listener.errors.append(
            InputError(f"the workers failed more often than run.restarts allows, last with: {cause}")
        )
    except SystemExit as exit_on_ctrl_c:
        raise KeyboardInterrupt from exit_on_ctrl_c
    finally:
        # A thread that still uses Ray when it shuts down aborts the process.
        listener.finished.set()
        listener.join()
    if listener.errors:
        raise listener.errors[0]
    if not run.is_complete():  # Ray Train returns normally after a stop
        raise TrainingStopped
