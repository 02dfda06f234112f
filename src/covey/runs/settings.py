"""The two sets of options: a run's `Config`, which is recorded, and those of one `Call`."""

import datetime
import itertools
import math
import os
import re
from collections.abc import Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from covey.options import (
    Mark,
    Metavar,
    OneOrMore,
    Options,
    Replaceable,
    Seconds,
    Steps,
    Whole,
    count,
    unwrapped,
)
from covey.runs import yaml_text
from covey.spec import FORMAT
from covey.system.imports import Reference, keep

if TYPE_CHECKING:  # importing it would bring JAX
    from covey.algorithms.protocol import AnAlgorithm
else:
    AnAlgorithm = Any

_MAX_VALUES, _MAX_DEPTH = 100_000, 20
_MAX_SCENARIOS = 1000
_NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"


def _plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as they will come back from YAML, so that a resumed run sees the same."""
    counter = itertools.count()

    def convert(value: Any, depth: int) -> Any:
        if next(counter) > _MAX_VALUES or depth > _MAX_DEPTH:
            raise ValueError(f"it has over {_MAX_VALUES:,} values or {_MAX_DEPTH} levels")
        value = unwrapped(value)
        if isinstance(value, Mapping):
            return {convert(k, depth + 1): convert(v, depth + 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item, depth + 1) for item in value]
        if value is None or isinstance(value, datetime.date):
            return value
        for kind in (bool, int, float, str):
            if isinstance(value, kind):
                return kind(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise ValueError(
            f"a {type(value).__name__} cannot be stored in config.yaml."
            " Pass a function that builds the environment with it"
        )

    return convert(arguments, 0)


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _names(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(str, value))  # an agent's id may be a number
    return [name.strip() for name in str(value).split(",") if name.strip()]


def _in_order(changes: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
    found = []
    for change in changes:
        named = {key.replace("-", "_"): value for key, value in _plain(change).items()}
        step = count(named.pop("step", None))
        step = int(step) if isinstance(step, str) and step.isdecimal() else step
        if not isinstance(step, int | float) or step < 0 or step % 1:
            raise ValueError("each should have a whole `step`, from which it applies")
        found.append({"step": int(step)} | named)
    return tuple(sorted(found, key=itemgetter("step")))


def _environment(value: Any) -> Any:
    if not (isinstance(value, str) or callable(value) or hasattr(value, "step")):
        raise ValueError("it should be an id, a class, a function or an environment")
    return value


def _controller(value: Any) -> Any:
    if not (isinstance(value, str) or callable(value) or hasattr(value, "act")):
        raise ValueError('it should be a run, a policy, "random", a function or a class')
    return value


def _varied(given: dict[str, Any]) -> dict[str, Any]:
    """For each argument a list of values, or a range as the text "LOW:HIGH"."""
    found: dict[str, Any] = {}
    for key, values in _plain(
        {k: x.tolist() if hasattr(x, "tolist") else x for k, x in given.items()}
    ).items():
        if isinstance(values, str) and (ends := re.fullmatch(f"{_NUMBER}:{_NUMBER}", values)):
            if not -math.inf < float(ends[1]) < float(ends[2]) < math.inf:
                raise ValueError(f"the range of {key} should rise, as LOW:HIGH")
            found[key] = ":".join(ends.groups())
            continue
        if isinstance(text := values, str):
            values = yaml_text.parse(f"[{text}]", f"--vary {key}")
            yaml_text.refuse_ambiguous(f"[{text}]", f"--vary {key}", is_argument=True)
        found[key] = values if isinstance(values, list) else [values]
        if not found[key]:
            raise ValueError(f"{key} needs some values, as A,B,C, or a range, as LOW:HIGH")
    if math.prod(len(x) for x in found.values() if isinstance(x, list)) > _MAX_SCENARIOS:
        raise ValueError(f"its lists have over {_MAX_SCENARIOS:,} combinations")
    return found


PathText = Annotated[str, BeforeValidator(_path_text)]
Env = Annotated[Any, AfterValidator(_environment)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]
_Arguments = Annotated[dict[str, Any], AfterValidator(_plain)]
_Count = Annotated[Whole, Field(ge=1, le=16_384)]

EnvArg = Annotated[
    _Arguments, Field(description="passed to the environment, the value read as YAML; repeatable")
]
MaxEpisodeSteps = Annotated[Steps | None, Field(description="truncate episodes at this length")]
Wrapper = Annotated[
    tuple[Reference, ...],
    OneOrMore,
    Field(description="a function or class that wraps the environment; repeatable"),
    Metavar("MODULE:NAME"),
]
ScreenSize = Annotated[
    Annotated[Whole, Field(ge=0, le=160)] | None,
    Field(description="an Atari game's frames are this wide, by default 84; 0 for the raw game"),
]
Opponent = Annotated[
    dict[str, PathText],
    Field(description="play an agent at random, or by another run's best policy; repeatable"),
    Metavar("AGENT=random|RUN"),
]
StochasticOpponents = Annotated[
    bool, Field(description="opponents from a run sample their actions, and are not greedy")
]
Reward = Annotated[
    Reference | None,
    Field(description="a function that replaces the rewards in training only"),
    Metavar("MODULE:NAME"),
]
Ship = Annotated[
    tuple[PathText, ...],
    OneOrMore,
    Field(description="send these files to a cluster too, beside the Python ones; repeatable"),
    Mark.NEUTRAL,
    Metavar("GLOB"),
    Replaceable("replaces the run's patterns; repeatable"),
]
EnvTimeout = Annotated[
    Annotated[Seconds, Field(ge=0.001, le=1e8)] | None,
    Field(description="restart an environment whose reset or step takes longer; by default never"),
    Mark.NEUTRAL,
    Metavar("SECONDS"),
    Replaceable(),
]
EnvIndex = Annotated[
    str | None,
    Field(description="pass each copy of the environment its own number as this argument"),
    Mark.NEUTRAL,
    Metavar("NAME"),
    Replaceable(),
]
Isolate = Annotated[
    bool,
    Field(description="give each copy of the environment a process of its own"),
    Mark.NEUTRAL,
    Replaceable(),
]
EnvPython = Annotated[
    PathText | None,
    Field(
        description="likewise, in this other Python, which needs only the environment's packages"
    ),
    Mark.NEUTRAL,
    Metavar("PATH"),
    Replaceable(),
]
EnvCopies = Annotated[
    _Count | None,
    Field(description="the most copies of the environment that may be alive at once"),
    Mark.NEUTRAL,
    Replaceable(),
]
Restore = Annotated[
    Literal["auto", "state", "replay", "reset"],
    Field(
        description="how an environment is brought back: by its get_state and set_state, by"
        " repeating its actions, or by a new episode; auto is the first if it has them"
    ),
    Mark.NEUTRAL,
    Replaceable(),
]
ImageChannels = Annotated[
    Literal["auto", "first", "last", "none"],
    Field(description="an image's axis of channels; none takes every array as a vector"),
]
ActionMask = Annotated[
    Literal["auto", "observation", "info", "method", "none"],
    Field(
        description="where the legal actions are flagged: observation['action_mask'],"
        " info['action_mask'] or env.action_masks(); auto uses the first that is offered"
    ),
]
LogInfo = Annotated[
    tuple[str, ...],
    OneOrMore,
    Field(description="report its sum, mean, max, min or last in each episode's infos; repeatable"),
    Metavar("KEY[:HOW]"),
]
_Measure = Annotated[str, Field(min_length=1)] | None
Maximize = Annotated[
    _Measure,
    Field(description="judge by this: return, length, or an info KEY:sum|mean|max|min|last"),
    Metavar("MEASURE"),
]
Minimize = Annotated[_Measure, Field(description="likewise, if less is better"), Metavar("MEASURE")]
Limit = Annotated[
    dict[str, float],
    Field(description="the most that info[KEY] may sum to in the mean episode; repeatable"),
    Metavar("KEY=N"),
]
_Controller = Annotated[Any, BeforeValidator(_path_text), AfterValidator(_controller)] | None
Against = Annotated[
    _Controller,
    Field(description="compare with a run, random, or a function or class as module:name"),
    Metavar("CONTROLLER"),
]
Entities = Annotated[
    tuple[str, ...],
    OneOrMore,
    Field(
        description="that array's rows are entities, and PRESENT flags the real ones; repeatable"
    ),
    Metavar("KEY[:PRESENT]"),
]
ActOn = Annotated[
    str | None,
    Field(description="the action chooses one of those entities, or has a row for each"),
    Metavar("KEY"),
]
MaxEntities = Annotated[
    Annotated[Whole, Field(ge=1, le=1024)] | None,
    Field(description="the most entities of a kind in training, where the spaces do not say"),
]
Vary = Annotated[
    dict[str, Any],
    AfterValidator(_varied),
    Field(description="an argument of the environment that takes several values; repeatable"),
    Metavar("KEY=A,B,C|LOW:HIGH"),
]


class Config(Options):
    """All that shapes a run's result, as `config.yaml` records it."""

    algorithm: Annotated[AnAlgorithm, Mark.INTERNAL]  # with its hyperparameters
    env: Annotated[
        Env,
        Mark.INTERNAL | Mark.SCORED | Mark.LEARNED_FROM,
        Metavar("ENV"),
        Replaceable("the same environment, if it can no longer be found"),
    ]
    steps: Annotated[
        Steps,
        Field(description="environment steps in all, such as 1e6 or 500k"),
        Mark.COMMON,
        Replaceable("the new total of environment steps"),
    ] = 1_000_000
    decay_steps: Annotated[
        Steps | None,
        Field(description="what schedules span; by default the first --steps"),
        Mark.CHANGES | Mark.RECORDED,
    ] = None
    seed: Annotated[
        Seed,
        Field(description="fixes every random number of the run"),
        Mark.COMMON | Mark.FIXED | Mark.NEUTRAL,
    ] = 0
    env_arg: Annotated[EnvArg, Mark.COMMON | Mark.CHANGES | Mark.SCORED | Mark.LEARNED_FROM] = {}
    eval_env_arg: Annotated[
        _Arguments,
        Field(description="overrides --env-arg in evaluation; repeatable"),
        Mark.CHANGES | Mark.SCORED,
    ] = {}
    vary: Annotated[Vary, Mark.FIXED] = {}
    against: Annotated[Against, Mark.COMMON | Mark.NEUTRAL, Replaceable()] = None
    limit: Annotated[Limit, Mark.COMMON | Mark.CHANGES | Mark.SCORED] = {}
    maximize: Annotated[Maximize, Mark.SCORED] = None
    minimize: Annotated[Minimize, Mark.SCORED] = None
    max_episode_steps: Annotated[MaxEpisodeSteps, Mark.CHANGES | Mark.SCORED] = None
    env_timeout: EnvTimeout = None
    env_index: EnvIndex = None
    env_copies: EnvCopies = None
    isolate: Isolate = False
    env_python: EnvPython = None
    restore: Restore = "auto"
    action_mask: ActionMask = "auto"
    critic_only: Annotated[
        tuple[str, ...],
        OneOrMore,
        Field(description="a key of a Dict observation that critics see, and the policy does not"),
        Metavar("KEY"),
    ] = ()
    entities: Annotated[Entities, Mark.FIXED] = ()
    act_on: Annotated[ActOn, Mark.FIXED] = None
    max_entities: Annotated[MaxEntities, Mark.FIXED] = None
    max_edges: Annotated[
        Annotated[Whole, Field(ge=1, le=65_536)] | None,
        Field(description="the most edges of a graph in training; by default from a trial"),
        Mark.FIXED,
    ] = None
    entity_width: Annotated[
        Annotated[Whole, Field(ge=2, le=1024, multiple_of=2)] | None,
        Field(description="features of each entity in the default network; by default 32"),
        Mark.FIXED,
    ] = None
    entity_layers: Annotated[
        Annotated[Whole, Field(ge=0, le=32)] | None,
        Field(description="its layers of attention, each of which crosses one edge; by default 2"),
        Mark.FIXED,
    ] = None
    wrapper: Annotated[
        Wrapper, Mark.SCORED | Mark.LEARNED_FROM, Replaceable("likewise the wrappers; repeatable")
    ] = ()
    reward: Annotated[
        Reward, Mark.SCORED | Mark.LEARNED_FROM, Replaceable("likewise the reward function")
    ] = None
    network: Annotated[
        Annotated[Reference, AfterValidator(keep)] | None,
        Field(description="your own Equinox module, from an observation to the features"),
        Metavar("MODULE:NAME"),
    ] = None
    clip_rewards: Annotated[
        bool | None,
        Field(description="learn from rewards within ±1; by default only in Atari"),
        Mark.LEARNED_FROM,
    ] = None
    frame_stack: Annotated[
        Annotated[Whole, Field(ge=1, le=64)] | None,
        Field(description="the latest observations that the policy sees; by default 1, in Atari 4"),
        Mark.FIXED,
    ] = None
    image_channels: Annotated[ImageChannels, Mark.FIXED] = "auto"
    screen_size: Annotated[ScreenSize, Mark.FIXED] = None
    opponent: Annotated[Opponent, Mark.FIXED] = {}
    frozen: Annotated[
        tuple[str, ...],
        OneOrMore,
        Field(description="an agent that keeps its weights; repeatable"),
        Mark.FIXED,
        Metavar("AGENT"),
    ] = ()
    stochastic_opponents: Annotated[StochasticOpponents, Mark.RECORDED] = False
    team: Annotated[
        dict[str, Annotated[tuple[str, ...], BeforeValidator(_names), Field(min_length=1)]] | None,
        Field(description="a side and its agents; repeatable; by default read from the rewards"),
        Mark.FIXED,
        Metavar("NAME=AGENT,AGENT"),
    ] = None
    self_play: Annotated[
        bool,
        Field(description="one policy takes every seat, against itself and its earlier selves"),
        Mark.FIXED,
    ] = False
    pool_size: Annotated[
        Annotated[Whole, Field(ge=2, le=1000)] | None,
        Field(description="earlier policies that self-play keeps; by default 10"),
        Mark.RECORDED,
    ] = None
    pool_every: Annotated[
        Steps | None,
        Field(description="steps between additions to them; by default 50 in a run"),
        Mark.RECORDED,
    ] = None
    log_info: LogInfo = ()
    init_from: Annotated[
        _Controller,
        Field(description="start from a run's networks, or from a clone of your module:name"),
        Metavar("CONTROLLER"),
        Replaceable("the same controller, if it has yet to be recorded and cannot be found"),
    ] = None
    replay_from: Annotated[
        PathText | None,
        Field(
            description="fill the replay buffer from a run, a Minari dataset or a PARL .npz file"
        ),
        Metavar("PATH"),
    ] = None
    dataset: Annotated[
        PathText | None,
        Field(description="the Minari dataset of iql, td3bc or bc: a folder or a local id"),
        Metavar("PATH"),
        Replaceable("the same dataset, if it has moved"),
    ] = None
    ship: Ship = ()
    actors: Annotated[
        _Count | None,
        Field(description="groups that the environments are stepped in; by default one per CPU"),
        Mark.RECORDED,
    ] = None
    learner_threads: Annotated[
        _Count | None,
        Field(description="threads for the updates; by default one per CPU, or 1 per seed"),
        Mark.RECORDED,
    ] = None
    mapped_runs: Annotated[
        Annotated[Whole, Field(ge=1, le=64)] | None,
        Field(description="seeds or trials in each compiled call; by default several on a GPU"),
        Mark.RECORDED,
    ] = None
    eval_every: Annotated[
        Steps | None,
        Field(description="steps between evaluations; by default 8 times what one takes"),
        Mark.CHANGES,
    ] = None
    eval_episodes: Annotated[
        Annotated[Whole, Field(ge=0, le=1_000_000)] | None,
        Field(description="episodes per evaluation, by default as their noise needs; 0 for none"),
        Mark.CHANGES | Mark.RECORDED,
    ] = None
    checkpoint_every: Annotated[
        Steps | None,
        Field(description="steps between checkpoints; by default every 30 seconds"),
        Mark.CHANGES | Mark.NEUTRAL,
    ] = None
    keep_every: Annotated[
        Steps | None,
        Field(description="keep a policy this often, for eval --checkpoint STEP"),
        Mark.CHANGES | Mark.NEUTRAL,
    ] = None
    log_every: Annotated[
        Steps | None,
        Field(description="steps between metrics records; by default about 200 a run"),
        Mark.CHANGES | Mark.NEUTRAL,
    ] = None
    changes: Annotated[
        tuple[dict[str, Any], ...], Field(max_length=1000), AfterValidator(_in_order), Mark.INTERNAL
    ] = ()
    format: Annotated[int, Field(ge=2, le=FORMAT), Mark.INTERNAL] = (
        FORMAT  # whose ways of learning it keeps
    )
    origins: Annotated[dict[str, tuple[float, ...]] | None, Mark.INTERNAL] = (
        None  # of observations; by default from a trial
    )


class Call(Options):
    """What belongs to one call of `train` or `resume`, and is not recorded."""

    workers: Annotated[
        Annotated[Whole, Field(ge=0)] | None,
        Field(description="worker processes; 0 is inline; by default one per actor and CPU"),
    ] = None
    cluster: Annotated[
        str | None,
        Field(description="run the workers on the cluster whose head is there"),
        Metavar("ADDRESS"),
    ] = None
    device: Annotated[
        Literal["auto", "cpu", "gpu"], Field(description="where the learner runs")
    ] = "auto"
    target_return: Annotated[
        float | None, Field(description="stop when an evaluation's mean reaches this")
    ] = None
    time_limit: Annotated[
        Seconds | None,
        Field(description="stop after so long, such as 90, 30m or 1h"),
        Mark.COMMON,
        Metavar("SECONDS"),
    ] = None
    updates: Annotated[
        Steps | None, Field(description="in place of --steps, for learning from a --dataset")
    ] = None
    quiet: Annotated[bool, Field(description="show no progress")] = False
    out: Annotated[
        PathText | None,
        Field(description="the run folder; by default a new one under runs/"),
        Mark.COMMON | Mark.NEW_RUN,
        Metavar("DIR"),
    ] = None
    seeds: Annotated[
        Annotated[Whole, Field(ge=1, le=1000)] | None,
        Field(description="train so many runs side by side, from --seed upward, in OUT/seed-S"),
        Mark.COMMON | Mark.NEW_RUN,
    ] = None


class SearchOptions(Options):
    trials: Annotated[Whole, Field(ge=1, le=100_000, description="how many in all")] = 30
    search: Annotated[
        _Arguments,
        Field(description="an option's range or choices; repeatable; by default the usual ones"),
        Metavar("KEY=LOW:HIGH[:log]|A,B,C"),
    ] = {}
    leaders: Annotated[
        Whole, Field(ge=1, le=100, description="best trials to repeat, beside the defaults")
    ] = 2
    seeds: Annotated[Whole, Field(ge=2, le=1000, description="new seeds to repeat each on")] = 5
