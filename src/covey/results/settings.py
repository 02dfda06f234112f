"""The options of evaluating, playing, exporting and inspecting."""

from typing import Annotated

from pydantic import Field

from covey.options import Metavar, OneOrMore, Options, Whole
from covey.runs.settings import (
    ActionMask,
    Env,
    EnvArg,
    EnvCopies,
    EnvIndex,
    ImageChannels,
    LogInfo,
    MaxEpisodeSteps,
    Opponent,
    PathText,
    Restore,
    Seed,
    StochasticOpponents,
    Wrapper,
)

Episodes = Annotated[Whole, Field(ge=1, le=1_000_000, description="how many to play")]
Checkpoint = Annotated[
    str | Whole | None,
    Field(description="best (the default), latest, or a kept step"),
    Metavar("WHICH"),
]


class EvalSettings(Options):
    episodes: Episodes = 10
    seed: Annotated[Seed, Field(description="episode i is reset with this seed plus i")] = 0
    checkpoint: Checkpoint = None
    stochastic: Annotated[bool, Field(description="sample actions, as in training")] = False
    env: Annotated[Env | None, Field(description="by default the run's own"), Metavar("ENV")] = None
    env_arg: EnvArg = {}
    max_episode_steps: MaxEpisodeSteps = None
    wrapper: Wrapper = ()
    env_index: EnvIndex = None
    log_info: LogInfo = ()
    opponent: Opponent = {}
    stochastic_opponents: StochasticOpponents = False


class PlaySettings(EvalSettings):
    video: Annotated[
        PathText | None,
        Field(description="write this .mp4 or .gif, and open no window"),
        Metavar("FILE"),
    ] = None
    episodes: Episodes = 1


class RecordSettings(EvalSettings):
    out: Annotated[PathText, Field(description="the dataset's new folder"), Metavar("DIR")]


class ExportSettings(Options):
    onnx: Annotated[PathText, Field(description="the file to write"), Metavar("FILE")]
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
    restore: Restore = "auto"
    image_channels: ImageChannels = "auto"
    action_mask: ActionMask = "auto"
