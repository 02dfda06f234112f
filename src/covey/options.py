"""How an option is declared: once, with its type, range and help, for flags, YAML and Python."""

import json
import re
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Flag, auto
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from covey.errors import UsageError, suggestion

Note = TypeVar("Note")

# Stable-Baselines3's and RL Zoo's names, each with those of Covey's that it may stand for.
_ELSEWHERE = {
    "lr": "learning_rate",
    "n_steps": "n_step rollout_length",
    "train_freq": "updates_per_step",
    "gradient_steps": "updates_per_step",
    "n_envs": "envs",
    "num_envs": "envs",
    "n_epochs": "epochs",
    "total_timesteps": "steps",
    "n_timesteps": "steps",
    "timesteps": "steps",
    "clip_range": "clip",
    "ent_coef": "entropy_bonus alpha",
    "log_std_init": "initial_std",
    "buffer_size": "replay_capacity",
    "learning_starts": "warmup_steps",
    "target_update_interval": "target_every",
    "n_critics": "critics",
    "net_arch": "hidden",
    "policy_kwargs": "hidden",
    "activation_fn": "activation",
    "action_noise": "exploration_noise",
    "target_policy_noise": "target_noise",
    "exploration_initial_eps": "initial_epsilon",
    "exploration_final_eps": "final_epsilon",
    "env_kwargs": "env_arg",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes episodes",
    "save_freq": "checkpoint_every",
    "log_interval": "log_every",
    "tensorboard_log": "out",
    "verbose": "quiet",
    "target_kl": "epochs clip",
    "vf_coef": "critic_learning_rate",
    "clip_range_vf": "",
    "use_sde": "",
}
_ABSENT = {
    "target_kl": "early stop by KL divergence",
    "vf_coef": "weight for the value loss, as the critic has its own optimiser",
    "clip_range_vf": "clipping of values",
    "use_sde": "state-dependent exploration",
}


class Mark(Flag):
    """What an option is, beyond its type. It is given in its field's `Annotated`."""

    COMMON = auto()  # `--help` shows it first
    INTERNAL = auto()  # it has no flag
    # A compiled update takes it as an argument, so that another value needs no other code. The
    # equations may not branch on it, unless by `is_zero`.
    TRACED = auto()
    SHAPING = auto()  # the model's arrays depend on it, so `--init-from` passes it on
    FIXED = auto()  # what a run has stored fits no other value, or it applies only at the start
    CHANGES = auto()  # a setting that may change from a step on, as a hyperparameter's number may
    SCORED = auto()  # with another value, earlier evaluations measured something else
    LEARNED_FROM = auto()  # with another value, replay holds rewards that would not be paid
    RECORDED = auto()  # it shapes the result in some other way, so an edit is announced
    NEUTRAL = auto()  # runs that differ only in such settings are repeats of one experiment
    NEW_RUN = auto()  # a resume does not take it


@dataclass(frozen=True)
class Metavar:
    """What stands for its value in `--help`."""

    text: str


@dataclass(frozen=True)
class Replaceable:
    """A resume may replace the stored value, for the whole run."""

    help: str = "replaces the run's"


def marked(kind: type[BaseModel], mark: Mark) -> list[str]:
    """The fields with any of those marks. One that is declared anew keeps its parents'."""
    models = [
        each for each in kind.__mro__ if issubclass(each, BaseModel) and each is not BaseModel
    ]
    found = {
        name
        for each in models
        for name, field in each.model_fields.items()
        if any(isinstance(own, Mark) and own & mark for own in field.metadata)
    }
    return [name for name in kind.model_fields if name in found]


def noted(kind: type[BaseModel], note: type[Note]) -> dict[str, Note]:
    """By field, the last of that class in its `Annotated`."""
    fields = kind.model_fields.items()
    return {name: x for name, field in fields for x in field.metadata if isinstance(x, note)}


class Options(BaseModel):
    """A frozen set of options, whose mistakes are reported as `UsageError`."""

    model_config: ClassVar[ConfigDict] = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    def __init__(self, **values: Any) -> None:
        refuse_unknown(values, type(self).model_fields)
        try:
            super().__init__(**{name: unwrapped(value) for name, value in values.items()})
        except ValidationError as error:
            raise UsageError(_explain(error)) from None

    def preferring(self, **defaults: Any) -> Self:
        """With these values for the options that were not given."""
        given = self.model_fields_set
        return self.model_copy(update={k: v for k, v in defaults.items() if k not in given})


def refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise UsageError(f"There is no option {name}.{hint(name, known)}")


def hint(name: str, known: Iterable[str]) -> str:
    """As `suggestion`, for options or flags. Other libraries' names often resemble a wrong one."""
    ours = {each.lstrip("-").replace("-", "_"): each for each in known}
    theirs = name.lstrip("-").replace("-", "_")
    if theirs not in _ELSEWHERE:
        return suggestion(name, ours.values())
    meant = [ours[each] for each in _ELSEWHERE[theirs].split() if each in ours]
    if theirs in _ABSENT:
        return f" Covey has no {_ABSENT[theirs]}." + f" See {' and '.join(meant)}." * bool(meant)
    return f" Did you mean {meant[0]}?" if meant else ""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def words(name: str, value: Any) -> list[str]:
    """An option with its value, as a command has it."""

    def text(each: Any) -> str:
        if name.endswith("env_arg"):
            return json.dumps(each, ensure_ascii=False, default=str)
        return (
            ",".join(json.dumps(x) if name == "vary" else x for x in each)
            if isinstance(each, list | tuple)
            else str(each)
        )

    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if isinstance(value, dict):
        return [word for key, each in value.items() for word in (flag(name), f"{key}={text(each)}")]
    if isinstance(value, list | tuple) and value and isinstance(value[0], str):
        return [word for each in value for word in (flag(name), each)]
    return [flag(name), *map(str, value if isinstance(value, list | tuple) else [value])]


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "none"
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def _explain(error: ValidationError) -> str:
    """A line for each option at fault. Only its first problem is told: the rest follow from it."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        name = str(problem["loc"][0])
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        given = reprlib.repr(problem["input"])[:200]
        lines.setdefault(name, f"{name} ({flag(name)}) cannot be {given}: {reason}.")
    return "\n".join(lines.values())


def unwrapped(value: Any) -> Any:
    """A NumPy number as Python's own."""
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def count(value: Any) -> Any:
    """Let `1e6` or `1M` stand for an integer, and keep `true` from standing for 1."""
    value = unwrapped(value)
    if isinstance(value, bool):
        raise ValueError("it should be a whole number")
    if isinstance(value, str) and not value.isdecimal():
        power = {"k": "e3", "m": "e6", "g": "e9", "b": "e9"}.get(value[-1:].lower())
        with suppress(ValueError):
            return float(value[:-1] + power if power else value)
    return value


def _seconds(value: Any) -> Any:
    """From a duration such as `90s`, `1h30m` or `2d`."""
    units = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
    part = r"(\d+(?:\.\d+)?)(min|[smhd])"
    if isinstance(value, str) and re.fullmatch(f"(?:{part})+", value):
        return sum(float(number) * units[unit] for number, unit in re.findall(part, value))
    return value


def _several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Whole = Annotated[int, BeforeValidator(count)]
Steps = Annotated[Whole, Field(ge=1, le=10**15)]
Positive = Annotated[float, Field(gt=0)]
Seconds = Annotated[Positive, BeforeValidator(_seconds)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
OneOrMore = BeforeValidator(_several)
