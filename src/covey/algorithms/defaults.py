"""Every default that depends on the spaces or on a preset, in one table.

A rule may look at the kind of an observation or an action, and never at its size: a size tells the
benchmarks apart, and says little of the next problem. Pixels are the exception, for their cost.
"""

import inspect
from typing import Any, NamedTuple

from covey.algorithms.subclasses import names_in
from covey.spec import Spec
from covey.system.imports import is_users

SAMPLE_EFFICIENT = "sample-efficient"


class Rule(NamedTuple):
    algorithms: (
        str  # by their `default_rules`: Ape-X has DQN's rules too, DDPG TD3's, and MAPPO IPPO's
    )
    when: str  # traits, all of which must hold
    values: dict[str, Any]


def _rule(algorithms: str, when: str, **values: Any) -> Rule:
    return Rule(algorithms, when, values)


_DQN_PRESET: dict[str, Any] = {"updates_per_step": 1.0, "hidden": (256, 256), "learning_rate": 5e-4}
_DQN_PRESET |= {"target_every": 200, "exploration_fraction": 0.02}
_SAC_PRESET: dict[str, Any] = {"updates_per_step": 1.0, "atoms": 101, "normalize_returns": True}
_SAC_PRESET |= {"batch_norm": True, "actor_batch_norm": True, "weight_norm": True}
_SAC_PRESET |= {"layer_norm": False, "hidden": (128, 128), "critic_hidden": (256, 256)}
_SAC_PRESET |= {"batch_size": 128, "policy_delay": 3, "tau": 0.01, "alpha": 0.01, "n_step": 1}
_SAC_PRESET |= {"lag": 0, "learning_rate_floor": 0.1}
_SAC_PRESET_CONTINUOUS: dict[str, Any] = {"entropy_steps": 0, "warmup_steps": 2000}
_SAC_PRESET_CONTINUOUS |= {"alpha_learning_rate": 5e-3, "noise_color": 0.5}

# Of the rules that apply, the first to name an option gives its value.
RULES = (
    # A critic that knows nothing would undo a cloned policy, and so would large or random steps.
    _rule("ppo impala", "cloned", critic_warmup_steps=20_000, horizon_steps=0),
    _rule("ppo impala", "cloned", learning_rate=5e-5, critic_learning_rate=1e-3),
    _rule("ppo", "cloned discrete", early_entropy_bonus=0.0),
    _rule("ppo impala", "cloned continuous", initial_std=0.15),
    _rule("sac", "cloned", critic_warmup_steps=5000, warmup_steps=0, actor_batch_norm=False),
    _rule("sac", "cloned", learning_rate=1e-4, critic_learning_rate=1e-3, alpha=0.01),
    _rule("sac", "cloned", anchor_weight=0.2, updates_per_step=1.0),
    _rule("sac", "cloned continuous", entropy_steps=0),
    _rule("sac", "cloned", critic_hidden=(256, 256)),
    _rule("ppo impala", "cloned vectors", critic_hidden=(64, 64)),
    # Each entity passes through the torso, and with --act-on through the heads. So those are small,
    # and few updates are taken. An option is an entity, and the whole state is seldom shown.
    _rule("ppo impala sac dqn bc", "act-on", hidden=(64,)),
    _rule("ppo impala sac", "act-on", critic_hidden=(64, 64)),
    _rule("sac", "act-on", batch_norm=False, actor_batch_norm=False, layer_norm=True),
    _rule("ppo", "entities", epochs=2),
    # A team's row holds an image for each agent.
    _rule("ippo", "pixels", envs=8, rollout_length=32, batch_size=32, epochs=4, learning_rate=4e-4),
    _rule("qmix maddpg", "pixels", envs=4, batch_size=16, learning_rate=3e-4, warmup_steps=1000),
    # A game pays at its end, and a policy that narrows early never meets most positions.
    _rule("ippo", "self-play", gamma=0.99, entropy_bonus=0.25, hidden=(128, 128)),
    _rule("ippo", "self-play vectors", envs=64, rollout_length=32, epochs=4),
    # Convolutions take most of an update, and their features need no more layers.
    _rule("ppo ippo impala bc", "convolved", hidden=()),
    _rule("ppo ippo impala", "pixels", gamma=0.99, horizon_steps=0, entropy_bonus=0.01),
    _rule("iql", "pixels", envs=320, batch_size=32, learning_rate=3e-4),
    _rule("ppo", "pixels", batch_size=256, epochs=4, learning_rate=4e-4),
    _rule("impala", "pixels", epochs=1, learning_rate=6e-4),
    _rule("apex", "pixels", batch_size=128, learning_rate=2.5e-4),
    _rule("dqn", "pixels", hidden=(), batch_size=32, learning_rate=1e-4, gamma=0.99, n_step=3),
    _rule("dqn", "pixels", learning_rate_floor=0.3, warmup_steps=10_000, target_every=4000),
    _rule("sac td3", "pixels", batch_size=64, learning_rate=3e-4),
    # Bytes have no unit, and as floats they would take four times the memory.
    _rule("sac td3 dqn maddpg qmix", "pixels screens", normalize_observations=False),
    # Nothing clips the update, so a policy soon moves too far from the one that acted. Standardised
    # advantages add to that, by blowing up the noise of a policy that has little left to gain.
    _rule("impala", "vectors discrete", normalize_advantages=False, entropy_bonus=0.001),
    _rule("impala", "discrete", learning_rate=5e-4, critic_learning_rate=3e-3),
    _rule("impala", "continuous", learning_rate=3e-4, critic_learning_rate=1e-3),
    # Ten epochs soon narrow a policy around the first thing that works, such as standing still.
    # A Beta's entropy has a limit, where the same bonus could widen a Gaussian without end.
    _rule("ppo", "vectors beta", early_entropy_bonus=0.2),
    # The noise of a wide policy adds up over a long trace.
    _rule("ppo", "vectors beta", gae_lambda=0.9),
    # So does that of random demand or breakdowns, beside which two choices differ little. But an
    # episode's end pays for steps long before, so "auto" is long where episodes have an outcome.
    # One that ends as its entities run out has none. A hidden state always needs the long trace.
    _rule("ppo", "entities choices discrete feedforward", gae_lambda=0.8),
    _rule("ppo", "vectors choices discrete feedforward", gae_lambda="auto"),
    _rule("ppo", "vectors choices discrete feedforward", early_entropy_bonus=0.05),
    # Draws by priority favour rare costs, so that anything less than a full correction misjudges
    # how likely those are.
    _rule("sac td3 dqn", "vectors prioritized", importance_exponent=1.0),
    # Most goals in replay lie a few steps ahead, and differ little from the state.
    _rule("sac td3 dqn", "hindsight", gamma=0.98, warmup_steps=1000),
    # Two options' values differ little. A sum of several rewards would bury that in their noise,
    # and in what exploring did meanwhile. So would the last updates, unless they are small.
    # As with λ, "auto" sums several where episodes have an outcome.
    _rule("sac dqn", "recurrent choices", n_step=5),
    _rule("sac td3 dqn", "vectors entities", n_step=1),
    _rule("sac", f"vectors {SAMPLE_EFFICIENT}", n_step=1),
    _rule("apex", "vectors", n_step=1),
    _rule("sac td3 dqn", "vectors", n_step="auto"),
    _rule("sac", "vectors choices", learning_rate_floor=0.03),
    _rule("sac", "pixels choices", gamma=0.995, n_step=5),
    _rule("sac", "choices", batch_size=128, warmup_steps=1000),
    # A softmax that narrows before the critics know the best option does not widen again.
    _rule("sac", f"{SAMPLE_EFFICIENT} choices", alpha=0.2, alpha_learning_rate=5e-3),
    _rule("dqn", SAMPLE_EFFICIENT, **_DQN_PRESET),
    _rule("sac", SAMPLE_EFFICIENT, **_SAC_PRESET),
    _rule("sac", f"{SAMPLE_EFFICIENT} continuous", **_SAC_PRESET_CONTINUOUS),
    # Noise that is drawn anew at each step cancels out, and leaves a heavy system where it was.
    # Noise that lasts drives a process far from its set point, unless it narrows, as SAC's does.
    _rule("sac", "continuous", noise_color=1.0),
    _rule("td3", "continuous", noise_color=0.5),
    _rule("sac", f"{SAMPLE_EFFICIENT} uniform", recency=1.0),
    _rule("sac td3", "continuous uniform", recency=1.0),
    _rule("sac td3", "continuous", hidden=(256, 256), batch_size=128),
    _rule("sac td3", "vectors continuous", learning_rate_floor=0.1),
    _rule("sac td3", "continuous", n_step=2),
)

# A search that began in format 2 goes on with the defaults that it had. These come first.
_OF_FORMAT_2 = (
    _rule("sac td3 dqn", "hindsight vectors", normalize_observations=True),
    _rule("dqn", "pixels", gamma=0.99, warmup_steps=10_000),
    _rule("sac td3 dqn", "hindsight", gamma=0.98, warmup_steps=1000),
    _rule("sac", "demonstrations vectors", normalize_observations=True),
    _rule("sac", "choices vectors", normalize_observations=True),
    _rule("sac dqn", f"{SAMPLE_EFFICIENT} vectors", normalize_observations=True),
    _rule("sac td3 dqn maddpg", "", normalize_observations=False),
    _rule("qmix", "", normalize_observations=True),
    _rule("dqn", "", normalize_rewards=False),
    _rule("ppo", "choices discrete", gae_lambda=0.95, early_entropy_bonus=0.0),
    _rule("sac td3 dqn", "prioritized", importance_exponent=0.4),
    _rule("dqn", "vectors", gamma=0.995, n_step=5, learning_rate_floor=0.05),
    _rule("sac", "choices", gamma=0.995, n_step=5, warmup_steps=1000),
    _rule("sac", f"{SAMPLE_EFFICIENT} choices", alpha_learning_rate=5e-3),
    _rule("sac", SAMPLE_EFFICIENT, n_step=1, learning_rate_floor=0.1, alpha_learning_rate=None),
    _rule("sac td3", "continuous", noise_color=1.0, n_step=2, warmup_steps=4000),
    _rule("sac td3", "", learning_rate_floor=0.3),
)


def preferred(spec: Spec, options: Any, cloned: bool = False) -> dict[str, Any]:
    """The table's values for the options that were left out. A subclass has its parent's rules.

    If the policy is `cloned`, it gives only what is particular to that.
    """
    names, declared = set(options.default_rules.split()), set(options.model_fields_set)
    for kind in filter(is_users, type(options).__mro__):  # the defaults that those declare hold
        declared |= inspect.get_annotations(kind).keys()
    seen = [field for each in spec.members for field in each.observation]
    traits = {
        "cloned": cloned,
        "hindsight": dict(options).get("hindsight"),
        "screens": all(f.image and f.dtype == "uint8" for f in seen if f.is_input),
        "demonstrations": dict(options).get("demonstration_share"),
        "recurrent": dict(options).get("recurrent"),
        "feedforward": not dict(options).get("recurrent"),
        "prioritized": dict(options).get("prioritized"),
        "uniform": not dict(options).get("prioritized"),
        "self-play": spec.team and spec.team.self_play,
        "entities": spec.entities,
        "act-on": spec.acted,
        "pixels": spec.has_pixels,
        "convolved": any(f.image and f.image.is_large for f in seen if f.is_input),  # in the policy
        "vectors": not spec.has_pixels,
        "choices": spec.action.choices,
        "continuous": spec.action.continuous,
        "discrete": not spec.action.continuous,  # choices alone
        "beta": spec.action.continuous
        and spec.action.continuous.bounded
        and dict(options).get("distribution") in ("auto", "beta"),
        SAMPLE_EFFICIENT: dict(options).get("preset") == SAMPLE_EFFICIENT,
    }
    read = names_in(type(options))  # by code that expects a number, and not "auto"
    if any("data" in vars(kind) for kind in filter(is_users, type(options).__mro__)):
        read.add("n_step")  # which "auto" would replace in what that method gives
    chosen: dict[str, Any] = {}
    for rule in (*_OF_FORMAT_2, *RULES) if spec.format < 3 else RULES:
        when = rule.when.split()
        applies = ("cloned" in when) == cloned and all(traits[trait] for trait in when)
        if applies and not names.isdisjoint(rule.algorithms.split()):
            taken = declared | chosen.keys()
            # A value that has been set holds for the critic too, and from the first step.
            chosen |= {
                name: value
                for name, value in rule.values.items()
                if taken.isdisjoint([name, name.removeprefix("critic_").removeprefix("early_")])
                and not (value == "auto" and name in read)
            }
    return chosen
