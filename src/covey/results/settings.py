"""The options of the commands that use a trained policy, and of inspecting."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from covey.options import Metavar, OneOrMore, Options, Seconds, Steps, Whole
from covey.runs.settings import (
    ActionMask,
    ActOn,
    Against,
    Entities,
    Env,
    EnvArg,
    EnvCopies,
    EnvIndex,
    EnvPython,
    EnvTimeout,
    ImageChannels,
    Isolate,
    Limit,
    LogInfo,
    MaxEntities,
    MaxEpisodeSteps,
    Maximize,
    Minimize,
    Opponent,
    PathText,
    Restore,
    Seed,
    StochasticOpponents,
    Vary,
    Wrapper,
)

Episodes = Annotated[Whole, Field(ge=1, le=1_000_000, description="how many to play")]
Checkpoint = Annotated[
    str | Whole | None,
    Field(description="best (the default), latest, or a kept step"),
    Metavar("WHICH"),
]


class TrialSettings(Options):
    episodes: Episodes = 10
    seed: Annotated[Seed, Field(description="episode i is reset with this seed plus i")] = 0
    checkpoint: Checkpoint = None
    stochastic: Annotated[bool, Field(description="sample actions, as in training")] = False
    env: Annotated[Env | None, Field(description="by default the run's own"), Metavar("ENV")] = None
    env_arg: EnvArg = {}
    max_episode_steps: MaxEpisodeSteps = None
    wrapper: Wrapper = ()
    env_index: EnvIndex = None
    env_timeout: EnvTimeout = None
    isolate: Isolate = False
    env_python: EnvPython = None
    log_info: LogInfo = ()
    opponent: Opponent = {}
    stochastic_opponents: StochasticOpponents = False


Workers = Annotated[
    Annotated[Whole, Field(ge=0, le=10_000)] | None,
    Field(description="processes that play; by default one per CPU, if a run's episodes take long"),
]


class EvalSettings(TrialSettings):
    against: Against = None
    limit: Limit = {}
    maximize: Maximize = None
    minimize: Minimize = None
    vary: Vary = {}
    workers: Workers = None
    out: Annotated[
        PathText | None, Field(description="write a row for each episode"), Metavar("FILE.csv")
    ] = None


class DiagnoseSettings(Options):
    steps: Annotated[
        Steps | None,
        Field(description="the most to take; by default a fifth of the run's, or 30 s of them"),
    ] = None
    time_limit: Annotated[
        Seconds | None,
        Field(description="the longest to take, such as 90 or 10m"),
        Metavar("SECONDS"),
    ] = None
    seed: Annotated[Seed, Field(description="episode i is reset with this seed plus i")] = 0


class MatchSettings(Options):
    episodes: Annotated[
        Episodes, Field(description="games for each pair, shared among the seats")
    ] = 100
    seed: Annotated[Seed, Field(description="of each seat's first game")] = 0
    checkpoint: Checkpoint = None
    stochastic: Annotated[bool, Field(description="sample actions, so that games differ")] = True
    env: Annotated[Env | None, Field(description="by default the first run's"), Metavar("ENV")] = (
        None
    )
    env_arg: EnvArg = {}
    max_episode_steps: MaxEpisodeSteps = None
    wrapper: Wrapper = ()
    workers: Workers = None


class PlaySettings(TrialSettings):
    video: Annotated[
        PathText | None,
        Field(description="write this .mp4 or .gif, and open no window"),
        Metavar("FILE"),
    ] = None
    episodes: Episodes = 1


class RecordSettings(TrialSettings):
    out: Annotated[PathText, Field(description="the dataset's new folder"), Metavar("DIR")]


def _range(ends: Any) -> Any:
    return ":".join(map(str, ends)) if isinstance(ends, list | tuple) else ends


class ImportSettings(Options):
    observation: Annotated[
        tuple[str, ...],
        OneOrMore,
        Field(description="what was seen", min_length=1),
        Metavar("COLUMN..."),
    ]
    action: Annotated[
        tuple[str, ...],
        OneOrMore,
        Field(description="what was done on seeing it", min_length=1),
        Metavar("COLUMN..."),
    ]
    reward: Annotated[
        str | Callable[..., Any],
        Field(description="what followed; or a function of the columns, as module:name"),
        Metavar("COLUMN"),
    ]
    out: Annotated[PathText, Field(description="the dataset's new folder"), Metavar("DIR")]
    episode: Annotated[
        str | None, Field(description="each of its values is a batch or a unit"), Metavar("COLUMN")
    ] = None
    time: Annotated[
        str | None, Field(description="dates or numbers that order the rows"), Metavar("COLUMN")
    ] = None
    terminated: Annotated[
        str | None, Field(description="1 where nothing can follow that step"), Metavar("COLUMN")
    ] = None
    max_gap: Annotated[
        Seconds | None,
        Field(description="between the rows of an episode; by default 1.5 usual intervals"),
        Metavar("SECONDS"),
    ] = None
    bounds: Annotated[
        dict[str, Annotated[str, BeforeValidator(_range)]],
        Field(description="of a continuous action; by default what was logged; repeatable"),
        Metavar("COLUMN=LOW:HIGH"),
    ] = {}
    category: Annotated[
        tuple[str, ...],
        OneOrMore,
        Field(description="read it as categories, numbered in that order; repeatable"),
        Metavar("COLUMN[=A,B,C]"),
    ] = ()
    missing: Annotated[
        tuple[str, ...],
        OneOrMore,
        Field(description="it stands for an empty cell; repeatable"),
        Metavar("TEXT"),
    ] = ()
    decimal_comma: Annotated[bool, Field(description="numbers are written as 1.234,5")] = False
    day_first: Annotated[
        bool | None, Field(description="whether 01/02/2026 is in February, if no date shows it")
    ] = None
    encoding: Annotated[str, Field(description="of CSV files"), Metavar("NAME")] = "utf-8-sig"


class ExportSettings(Options):
    onnx: Annotated[PathText | None, Field(description="write this ONNX file"), Metavar("FILE")] = (
        None
    )
    c: Annotated[
        PathText | None,
        Field(description="write this C source, and a header beside it"),
        Metavar("FILE"),
    ] = None
    checkpoint: Checkpoint = None
    agent: Annotated[
        str | None, Field(description="only this one of several"), Metavar("AGENT")
    ] = None


class ReportSettings(Options):
    out: Annotated[
        PathText,
        Field(description="a .html page; a .pdf, .svg or .png figure; or a .csv of scores"),
        Metavar("FILE"),
    ] = "report.html"
    episodes: Annotated[
        Episodes | None, Field(description="score every run afresh, on the same so many episodes")
    ] = None
    checkpoint: Checkpoint = None
    against: Against = None
    diagnose: Annotated[
        bool,
        Field(description="add what covey diagnose finds by experiments to each run's findings"),
    ] = False
    maximize: Maximize = None
    minimize: Minimize = None
    label: Annotated[
        tuple[str, ...],
        OneOrMore,
        Field(description="a name for each RUN, in order; repeatable"),
        Metavar("TEXT"),
    ] = ()
    baseline: Annotated[
        dict[str, str],
        Field(description="the scores that count as 0 and 1 across environments"),
        Metavar("ENV=LOW:HIGH"),
    ] = {}


class InspectSettings(Options):
    env_arg: EnvArg = {}
    max_episode_steps: MaxEpisodeSteps = None
    wrapper: Wrapper = ()
    env_index: EnvIndex = None
    env_copies: EnvCopies = None
    env_timeout: EnvTimeout = None
    isolate: Isolate = False
    env_python: EnvPython = None
    restore: Restore = "auto"
    image_channels: ImageChannels = "auto"
    action_mask: ActionMask = "auto"
    entities: Entities = ()
    act_on: ActOn = None
    max_entities: MaxEntities = None
