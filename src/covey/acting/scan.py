"""The collector for a JAX environment: acting and stepping in one scan, on the learner's device."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey import seeds
from covey.acting.actor import WorkerConfig
from covey.acting.collector import Round, Scoring
from covey.acting.noise import ColoredNoise
from covey.acting.worker import Evaluate, RolloutWorker
from covey.envs.sources.jax_env import Functions, key_of
from covey.envs.spaces import masks, space_json
from covey.envs.stepping.checked_env import NOT_FINITE, episode_limit
from covey.envs.stepping.episodes import EVALUATION_CAP, Episode
from covey.envs.stepping.position import Positions
from covey.envs.stepping.separate import Replaying, first_fault, refusal
from covey.errors import RunError, user_code
from covey.experience import Action, Array, Leaves, Observation, Rollout
from covey.networks.policies import Exploration, PolicyNetwork
from covey.networks.product import targeting
from covey.networks.torso import HiddenState
from covey.seeds import Purpose
from covey.system import compilation, storage


class Carry(NamedTuple):
    """Where B environments stand."""

    env: list[Array]
    seen: Leaves  # with its frames stacked
    first: Array
    last: Array
    terminal: Array
    hidden_state: HiddenState
    total: Array  # the episode's return so far
    length: Array


def cut_short(arrays: dict[str, Array]) -> dict[str, Array]:
    """Positions with their episodes truncated, and nothing kept of the environment's state."""
    kept = {name: x for name, x in arrays.items() if not name.startswith("of/env/")}
    return kept | {
        "of/last": np.ones_like(arrays["of/last"]),
        "of/first": np.zeros_like(arrays["of/last"]),
    }


class ScanCollector:
    def __init__(self, config: WorkerConfig, device: jax.Device) -> None:
        self._config, self._device, self._spaces = config, device, space_json.load(config.spaces)
        self._threads = int(device.platform == "cpu")
        self._colored = ColoredNoise(config.seed, range(config.envs), config.noise_color)
        self._stored: dict[str, Array] = {}
        self._carry: Carry | None = None
        jit = functools.partial(
            jax.jit, compiler_options=compilation.options(not self._threads, small=True)
        )
        self._collect, self._evaluate = jit(self._rollout), jit(self._episodes, static_argnums=2)

    def restore(self, positions: Positions, on_replay: Callable[[Replaying], None]) -> None:
        self._stored = positions if isinstance(positions, dict) else {}

    def request(self, round_: int, policies: Sequence[PolicyNetwork]) -> None:
        self._round, self._network, self._lag = round_, policies[0], min(len(policies) - 1, round_)

    def collect(self) -> Round:
        config, began, noise = self._config, time.monotonic(), None
        key = seeds.generator(config.seed, Purpose.ACTING, self._round).integers(
            2**32, size=2, dtype=np.uint32
        )
        if config.noise_color:
            length = config.rollout_length
            noise = self._colored.rows(self._round * length, length, self._network.noise_size)
        with user_code(config.train_env.name), jax.default_device(self._device):
            carry, rollout, accounts = self._collect(
                self._network, self._carry or self._first(), key, noise
            )
        is_sound, steps, count, total, length = np.asarray(accounts).tolist()
        if not is_sound:
            rollout = self._without_faults(jax.tree.map(np.array, rollout))
        self._carry = carry
        episodes = {"return": (total, int(count)), "length": (length, int(count))} if count else {}
        return Round(
            rollout, int(steps), episodes, True, self._lag, time.monotonic() - began, set()
        )

    def state(self) -> Positions:
        """They stay on the device until a checkpoint reads them."""
        return dict(zip(self._names, jax.tree.leaves(self._carry), strict=True))

    def evaluate(self, network: PolicyNetwork, tasks: Sequence[Evaluate]) -> Scoring:
        def episodes(task: Evaluate) -> list[Episode]:
            if task.controller:  # which is Python's, and steps one copy at a time
                with closing(RolloutWorker(self._config)) as worker:
                    return worker.evaluate(task)
            count = len(task.seeds)  # each size is compiled anew
            numbers = np.resize(np.array(task.seeds, np.uint32), 1 << (count - 1).bit_length())
            most = np.int32(task.most_steps or np.iinfo(np.int32).max)
            with user_code(self._config.eval_env.name), jax.default_device(self._device):
                given = jax.device_get(self._evaluate(network, numbers, task.stochastic, most))
            found = [
                Episode(float(r), int(n), {}, not over, digest=float(digest))
                for r, n, over, digest in zip(*(x[:count] for x in given), strict=True)
            ]
            for seed, episode in zip(task.seeds, found, strict=True):
                if not np.isfinite(episode.total_reward):
                    raise RunError(
                        f"{self._config.eval_env.name} gave a NaN or infinite value in the"
                        f" evaluation episode with seed {seed}. {NOT_FINITE}"
                    )
            return found

        return Scoring(lambda: True, lambda: list(map(episodes, tasks)))

    @functools.cached_property
    def _training(self) -> tuple[Functions, int | None]:
        env: Any = self._config.train_env()
        return env.unwrapped.functions, episode_limit(env)

    def _first(self) -> Carry:
        config, (functions, _) = self._config, self._training
        firsts = [
            seeds.first_episode_seed(config.seed, Purpose.EPISODES, e) for e in range(config.envs)
        ]
        begin = jax.jit(
            lambda s: self._begun(functions, self._network, jax.vmap(key_of, (0, None))(s, 0))
        )
        new = begin(np.array(firsts, np.uint32))
        named = storage.named("of", new)
        self._names = list(named)
        leaves = ({name: self._stored.get(name, x) for name, x in named.items()}).values()
        return jax.tree.unflatten(jax.tree.structure(new), leaves)

    def _begun(self, functions: Functions, network: PolicyNetwork, keys: jax.Array) -> Carry:
        state, observation = jax.vmap(functions.reset)(keys)
        count, frames, seen = len(keys), self._config.frames, self._leaves(observation)
        if frames > 1:
            seen = tuple(jnp.repeat(part[:, None], frames, 1) for part in seen)
        no, hidden_state = jnp.zeros(count, bool), network.torso.empty_memory(count)
        return Carry(
            state, seen, ~no, no, no, hidden_state, jnp.zeros(count), jnp.zeros(count, jnp.int32)
        )

    def _stepped(
        self, functions: Functions, limit: int | None, carry: Carry, action: Action, keys: jax.Array
    ) -> tuple[Carry, jax.Array]:
        given = jax.vmap(functions.step)(keys, carry.env, self._spaces.batch_to_env(action))
        state, observation, reward, terminal, truncated = given
        seen, length = self._leaves(observation), carry.length + 1
        if self._config.frames > 1:
            pairs = zip(carry.seen, seen, strict=True)
            seen = tuple(jnp.concatenate([old[:, 1:], new[:, None]], 1) for old, new in pairs)
        last = terminal | truncated | (length >= (limit or np.iinfo(np.int32).max))
        flags = jnp.zeros_like(last), last, terminal
        return Carry(state, seen, *flags, carry.hidden_state, carry.total + reward, length), reward

    def _rollout(
        self, network: PolicyNetwork, start: Carry, key: Array, noise: Array
    ) -> tuple[Carry, Rollout, jax.Array]:
        config, names, (functions, limit) = self._config, self._spaces.spec.names, self._training
        rows, env = (config.rollout_length, config.envs), jnp.arange(config.envs, dtype=jnp.int32)
        acting, stepping = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"))
        if noise is None:
            noise = jax.random.uniform(acting, (*rows, network.noise_size), minval=2**-24)

        def row(carry: Carry, given: tuple[jax.Array, jax.Array]) -> tuple[Carry, Any]:
            (noise_t, keys), seen = given, Observation(names, carry.seen)
            action, extras, after = network.act(seen, carry.hidden_state, Exploration(noise_t, env))
            moved, reward = self._stepped(
                functions, limit, carry._replace(hidden_state=after), action, keys
            )
            then = _chosen(carry.last, self._begun(functions, network, keys), moved)
            reward = jnp.where(carry.last, 0, reward)
            return then, (then._replace(env=[], hidden_state=None), action, reward, extras)

        with targeting(self._threads):
            end, (later, action, reward, extras) = jax.lax.scan(
                row, start, (noise, jax.random.split(stepping, rows))
            )
            every = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), start[1:5], later[1:5])
            reward = reward.clip(-1, 1) if config.clip_rewards else reward
            rollout = Rollout(
                Observation(names, every[0]),
                action,
                reward,
                *every[1:],
                extras,
                env,
                start.hidden_state,
            )  # type: ignore[call-arg]
            final = network.final_extras(
                rollout._replace(observation=Observation(names, end.seen)), end.hidden_state
            )
        limits = [*[config.limits[0]] * len(names), config.limits[1]]
        pairs = zip((*rollout.observation, reward), limits, strict=True)
        is_sound = jnp.stack(
            [(jnp.abs(x) < most).all() for x, most in pairs if x.dtype.kind == "f"]
        ).all()
        ended = (jnp.where(later.last, x, 0).sum() for x in (1, later.total, later.length))
        accounts = jnp.array([is_sound, rollout.valid.sum(), *ended], jnp.float32)
        return end, rollout if final is None else rollout._replace(extras=final), accounts

    def _episodes(
        self, network: PolicyNetwork, numbers: jax.Array, samples: bool, most: Array
    ) -> tuple[jax.Array, ...]:
        """Each seed's return and length, whether it ended, and the sum of its observations.

        Unless it `samples`, they are those of `covey eval`.
        """
        with jax.ensure_compile_time_eval():
            env: Any = self._config.eval_env()
        functions, limit = env.unwrapped.functions, episode_limit(env)
        keys_at = functools.partial(jax.vmap(key_of, (0, None)), numbers)

        def noise(key: jax.Array) -> jax.Array:
            return jax.random.uniform(
                jax.random.split(key)[0], (network.noise_size,), minval=2**-24
            )

        def later(standing: tuple[jax.Array, Carry, jax.Array]) -> tuple[Any, ...]:
            t, carry, digest = standing
            seen, keys = Observation(self._spaces.spec.names, carry.seen), keys_at(t + 1)
            first = jnp.zeros_like(carry.length)
            exploration = Exploration(jax.vmap(noise)(keys), first) if samples else None
            action, _, after = network.act(seen, carry.hidden_state, exploration)
            moved, _ = self._stepped(
                functions, limit, carry._replace(hidden_state=after), action, keys
            )
            shown = sum(jax.vmap(jnp.sum)(x.astype(jnp.float32)) for x in carry.seen)
            moved = moved._replace(total=moved.total + 0 * shown)  # a NaN spreads to the return
            return (
                t + 1,
                _chosen(carry.last, carry, moved),
                digest + jnp.where(carry.last, 0, shown),
            )

        def goes_on(standing: tuple[Any, ...]) -> jax.Array:
            return (standing[0] < jnp.minimum(limit or EVALUATION_CAP, most)) & ~standing[
                1
            ].last.all()

        with targeting(self._threads):
            start = (
                jnp.int32(0),
                self._begun(functions, network, keys_at(0)),
                jnp.zeros(len(numbers)),
            )
            _, end, digest = jax.lax.while_loop(goes_on, later, start)
        return end.total, end.length, end.last, digest

    def _leaves(self, observation: Any) -> Leaves:
        fields = zip(self._spaces.routes, self._spaces.spec.observation, strict=True)
        return tuple(
            masks.at(observation, route)
            .astype(jax.dtypes.canonicalize_dtype(f.dtype))
            .reshape(-1, *f.shape)
            for route, f in fields
        )

    def _without_faults(self, rollout: Rollout) -> Rollout:
        config = self._config
        if found := first_fault(rollout, self._spaces, *config.limits):
            row, column, fault = found
            step = self._round * config.rollout_length + row
            raise refusal(
                config.train_env.name, column, f"{fault}, at its step {step:,} in this run"
            )
        return rollout


def _chosen(flags: jax.Array, one: Carry, other: Carry) -> Carry:
    def where(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(flags, range(1, b.ndim)), a, b)

    return jax.tree.map(where, one, other)
