"""One call's training of one run: put its parts together, and take them apart however it ends."""

from contextlib import ExitStack, closing

from covey.acting import station
from covey.acting.inline import Inline
from covey.acting.pool import Pool
from covey.errors import UsageError
from covey.hosting.crew import Crew
from covey.hosting.local import Processes
from covey.runs import edits
from covey.runs.folder import RunFolder
from covey.runs.metrics import MetricsLog
from covey.runs.run import Run
from covey.runs.snapshot import Snapshot
from covey.training.display import Display
from covey.training.examiner import Examiner
from covey.training.learner import Learner
from covey.training.loop import Loop
from covey.training.monitor import Monitor, Session
from covey.training.preparation import Prepared


def run(folder: RunFolder, prepared: Prepared, snapshot: Snapshot, session: Session) -> Run:
    (algorithm, settings), ledger = prepared.config, snapshot.ledger
    display = Display(settings.steps, ledger, session.clock, session.call.quiet)
    display.say(_opening(prepared, folder, ledger.steps))
    with ExitStack() as stack:
        pool = Pool(
            prepared.plan,
            _crew(prepared, folder, stack),
            snapshot.positions,
            algorithm.data().arrival_order,
        )
        metrics = stack.enter_context(closing(MetricsLog(folder, ledger.logged_step)))
        monitor = Monitor(
            config=prepared.config,
            session=session,
            folder=folder,
            blueprint=prepared.blueprint,
            snapshot=snapshot,
            examiner=Examiner(prepared, snapshot, pool, folder.best),
            metrics=metrics,
            display=display,
        )
        pool.watch_replays(monitor.watch_replay)
        team = prepared.blueprint.spaces.spec.team
        learner = Learner(algorithm, snapshot.state, prepared.processor, team.names if team else ())
        loop = Loop(settings, snapshot, pool, learner, monitor)
        earlier, snapshot.settings = snapshot.settings, edits.recorded(prepared.config)
        if not ledger.rounds or earlier not in ({}, snapshot.settings):
            monitor.checkpoint()
        try:
            with display:
                reason = loop.run(prepared.blueprint.example(snapshot.policies[0]))
        except BaseException as error:
            if loop.whole:
                monitor.checkpoint()
                if not isinstance(error, Exception):
                    display.conclude("Interrupted", folder)
                elif ledger.rounds or not isinstance(error, UsageError):
                    display.say_saved(folder)
            raise
        monitor.checkpoint()
        display.conclude(reason, folder)
    return monitor.run()


def _crew(prepared: Prepared, folder: RunFolder, stack: ExitStack) -> Crew:
    plan, workers, cluster = prepared.plan, prepared.workers, prepared.cluster
    if cluster:
        label = f"{prepared.label} ({folder.path})"
        cluster.hire(station.__name__, plan, workers, label, plan.train_env)
        return cluster
    crew: Crew = Processes(station.__name__, plan, workers) if workers else Inline(plan)
    return stack.enter_context(closing(crew))


def _opening(prepared: Prepared, folder: RunFolder, steps: int) -> str:
    envs, workers, cluster = prepared.plan.envs, prepared.workers, prepared.cluster
    hosts = f"{workers} worker{'s' * (workers > 1)}"
    hosts = f"on up to {hosts} of {cluster}" if cluster else f"on {hosts}"
    return (
        f"{f'Resuming at step {steps:,}' if steps else 'Training'}: {prepared.label},"
        f" {envs} environment{'s' * (envs > 1)} {hosts if workers else 'in this process'},"
        f" learning on the {prepared.processor.device.platform.upper()}, into {folder.path}"
    ) + (f"\nShipped {cluster.shipment}." if cluster else "")
