"""The program of a worker that trains whole runs of a sweep, in turn or mapped together."""

import functools
import signal
import tempfile
import threading
from concurrent.futures import as_completed
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from covey.envs.sources import zoo
from covey.errors import CoveyError
from covey.experiments.launch import resume_numbered
from covey.experiments.sweep import Assignment, Report
from covey.processes.channel import Channel, signal_main_thread
from covey.runs.folder import RunFolder
from covey.runs.metadata import Metadata
from covey.runs.metrics import Record
from covey.runs.mirror import Difference, Mirror
from covey.runs.run import Run, code_of
from covey.system import compilation, mapping, storage
from covey.training.signals import Interruptions

_SECONDS_TO_SAVE = 30


def serve(channel: Channel) -> None:
    threading.Thread(target=_stop_on_hang_up, args=(channel,), daemon=True).start()
    source, code = channel.receive()
    code.install()
    compilation.is_in_sweep = True
    if isinstance(source, EnvSpec):  # the user's script may have made it
        gym.registry[source.id] = source
    elif isinstance(source, zoo.Registration):
        source.install()
    for assignments in channel:
        runs = [functools.partial(_train, each, channel) for each in assignments]
        if len(runs) == 1:
            runs[0]()
            continue
        with Interruptions() as signals, mapping.together(runs) as started, signals.allowed():
            for each in as_completed(started):
                each.result()


def _stop_on_hang_up(channel: Channel) -> None:
    channel.hung_up.wait()
    channel.ask_for_time(_SECONDS_TO_SAVE)
    signal_main_thread(signal.SIGTERM)  # which a run answers with a checkpoint


def _current_policy(run: Run) -> storage.Stored:
    policy = run.policy
    metadata = Metadata(code_of(run)["algorithm"], policy._spaces, policy._opponents)
    network = policy._network
    return storage.Stored(metadata.policy_arrays(network), metadata.header(run.steps, network))


def _train(assignment: Assignment, channel: Channel) -> None:
    first = assignment.first_index
    with ExitStack() as stack:
        mirror = None
        if isinstance(assignment.run, Path):
            folder = RunFolder(assignment.run)
        else:
            folder = RunFolder(stack.enter_context(tempfile.TemporaryDirectory()))
            assignment.run.apply(folder)
            mirror = Mirror(folder)
            mirror.assume_copied()

        def files() -> Difference | None:
            difference = mirror.difference() if mirror else None
            if difference:  # the asker keeps the settings, in which paths may differ
                difference.written.pop(folder.config.name, None)
            return difference

        def report(record: Record, run: Run) -> Any:
            due = mirror is not None and mirror.has_new_checkpoint()
            policy = _current_policy(run) if assignment.sends_policies else None
            channel.send(Report(first, run, record, files() if due else None, policy=policy))
            return channel.receive()

        try:
            run = resume_numbered(folder.path, report, first, assignment.given, assignment.options)
        except CoveyError as error:
            channel.send(Report(first, None, None, files(), str(error)))
        else:
            assert isinstance(run, Run)
            channel.send(Report(first, run, None, files()))
