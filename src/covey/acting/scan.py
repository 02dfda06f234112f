"""The collector for a JAX environment: acting and stepping in one scan, on the learner's device."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import seeds
from covey.acting.actor import WorkerConfig
from covey.acting.collector import Round, Scoring
from covey.acting.noise import ColoredNoise
from covey.acting.opponents import Matchup, Rival, drawn, rivals_of
from covey.acting.worker import Evaluate, RolloutWorker
from covey.envs.sources.jax_env import aside, key_of
from covey.envs.spaces import space_json
from covey.envs.stepping.checked_env import NOT_FINITE
from covey.envs.stepping.compiled import Carry, CompiledCopies, chosen
from covey.envs.stepping.episodes import EVALUATION_CAP, Episode
from covey.envs.stepping.position import Positions
from covey.envs.stepping.separate import Replaying, first_fault, refusal
from covey.errors import RunError, user_code
from covey.experience import Action, Array, Observation, Rollout, from_origins
from covey.networks.encoder import without
from covey.networks.policies import Exploration, Extras, PolicyNetwork
from covey.networks.product import targeting
from covey.processes.children import in_process
from covey.processes.packing import pack
from covey.seeds import Purpose
from covey.system import compilation, imports, mapping, storage

Players = tuple[PolicyNetwork, tuple[Rival, ...]]

_kept: "dict[Any, _Scans]" = {}


class ScanCollector:
    def __init__(self, config: WorkerConfig, device: jax.Device, mapped_runs: int = 1) -> None:
        self._config, self._device, self._spaces = config, device, space_json.load(config.spaces)
        self._colored = ColoredNoise(config.seed, range(config.envs), config.noise_color)
        self._stored: dict[str, Array] = {}
        self._carry: Carry | None = None
        self._players: Players
        self._scans = _scans_for(config, int(device.platform == "cpu"), mapped_runs)

    def restore(self, positions: Positions, on_replay: Callable[[Replaying], None]) -> None:
        self._stored = positions if isinstance(positions, dict) else {}

    def request(self, round_: int, policies: Sequence[Any]) -> None:
        self._round, self._lag, first = round_, min(len(policies) - 1, round_), policies[0]
        if isinstance(first, Matchup):
            self._players = (
                first.current,
                (Rival(first.past, None, True, self._spaces.spec.origins),),
            )
        else:
            self._players = first, rivals_of(self._config.opponents, self._spaces.spec)

    def collect(self) -> Round:
        config, began, noise = self._config, time.monotonic(), None
        key = seeds.generator(config.seed, Purpose.ACTING, self._round).integers(
            2**32, size=2, dtype=np.uint32
        )
        if config.noise_color:
            length = config.rollout_length
            noise = self._colored.rows(self._round * length, length, self._players[0].noise_size)
        with user_code(config.train_env.name), jax.default_device(self._device):
            carry, rollout, accounts = self._scans.collect(
                self._players, self._carry or self._first(), key, noise
            )
        (is_sound, steps, totals, are_finite), rollout = self._fetched(accounts, rollout)
        _refuse_unmeasured(config.train_env.name, are_finite)
        if not is_sound:
            rollout = self._without_faults(jax.tree.map(np.array, rollout))
        self._carry = carry
        episodes = {name: (float(total), int(n)) for name, (total, n) in totals.items() if n}
        return Round(
            rollout, int(steps), episodes, True, self._lag, time.monotonic() - began, set()
        )

    def state(self) -> Positions:
        """They stay on the device until a checkpoint reads them."""
        return dict(zip(self._names, jax.tree.leaves(self._carry), strict=True))

    def evaluate(self, network: PolicyNetwork, tasks: Sequence[Evaluate]) -> Scoring:
        return Scoring(lambda: True, lambda: [self._played(network, task) for task in tasks])

    def _fetched(self, accounts: Any, rollout: Rollout) -> tuple[Any, Rollout]:
        """All that the host reads, in one wait. What only updates need stays on the device."""
        spec, seen = self._spaces.spec, list(rollout.observation)
        status = {place: seen[place] for place in spec.places("status")}
        small = rollout._replace(observation=Observation((), ()), extras={}, memory=None)
        accounts, small, status = jax.device_get((accounts, small, status))
        observation = Observation(spec.names, (status.get(i, x) for i, x in enumerate(seen)))
        return accounts, small._replace(
            observation=observation, extras=rollout.extras, memory=rollout.memory
        )

    def _played(self, network: PolicyNetwork, task: Evaluate) -> list[Episode]:
        config, spec = self._config, self._spaces.spec
        if task.controller:  # which is Python's, and steps one copy at a time
            with in_process(building=True), closing(RolloutWorker(config)) as worker:
                return worker.evaluate(task)
        count = len(task.seeds)  # each size is compiled anew
        numbers = np.resize(np.array(task.seeds, np.uint32), 1 << (count - 1).bit_length())
        most = np.int32(task.most_steps or np.iinfo(np.int32).max)
        players = network, rivals_of({**config.opponents, **task.opponents}, spec)
        with user_code(name := config.eval_env.name), jax.default_device(self._device):
            given = jax.device_get(self._scans.evaluate(players, numbers, task.stochastic, most))
        totals, lengths, ended, digests, measured, are_finite = given
        _refuse_unmeasured(name, are_finite)
        found = []
        for index, seed in enumerate(task.seeds):
            if not np.isfinite(total := totals[index]).all():
                raise RunError(
                    f"{name} gave a NaN or infinite value in the evaluation episode with seed"
                    f" {seed}. {NOT_FINITE}"
                )
            episode = Episode(
                total_reward=float(total.mean()),
                length=int(lengths[index]),
                info={k: float(x[index]) for k, x in measured.items() if not np.isnan(x[index])},
                capped=not ended[index],
                agents=dict(zip(spec.agents, total.tolist(), strict=True)) if spec.team else None,
                digest=float(digests[index]),
            )
            found.append(episode)
        return found

    def _first(self) -> Carry:
        config = self._config
        firsts = [
            seeds.first_episode_seed(config.seed, Purpose.EPISODES, e) for e in range(config.envs)
        ]
        new = self._scans.begin(self._players, np.array(firsts, np.uint32))
        named = storage.named("of", new)
        self._names = list(named)
        leaves = ({name: self._stored.get(name, x) for name, x in named.items()}).values()
        return jax.tree.unflatten(jax.tree.structure(new), leaves)

    def _without_faults(self, rollout: Rollout) -> Rollout:
        config = self._config
        if found := first_fault(rollout, self._spaces, *config.limits):
            row, column, fault = found
            step = self._round * config.rollout_length + row
            raise refusal(
                config.train_env.name, column, f"{fault}, at its step {step:,} in this run"
            )
        return rollout


class _Scans:
    """The compiled functions, which take all that depends on a run's seed as arguments."""

    def __init__(self, config: WorkerConfig, threads: int, mapped_runs: int) -> None:
        self._config, self._threads, self._spaces = config, threads, space_json.load(config.spaces)
        self._training = CompiledCopies(config.train_env(), self._spaces, config.log_info, False)
        options = compilation.options(not threads, True)
        self.collect = mapping.jit(self._rollout, mapped_runs, True, compiler_options=options)
        self.evaluate = jax.jit(self._episodes, static_argnums=2, compiler_options=options)
        self.begin = jax.jit(self._first)

    def _first(self, players: Players, numbers: jax.Array) -> Carry:
        return _begun(self._training, players, jax.vmap(key_of, (0, None))(numbers, 0))

    def _acted(
        self, players: Players, carry: Carry, exploration: Exploration | None, keys: jax.Array
    ) -> tuple[Carry, Action, Extras]:
        (network, rivals), spaces = players, self._spaces
        seen, theirs = Observation(spaces.spec.names, carry.seen), []
        action, extras, after = network.act(
            from_origins(spaces.spec.origins, seen), carry.hidden_state, exploration
        )
        for number, (rival, before) in enumerate(zip(rivals, carry.theirs, strict=True)):
            own_keys = jax.vmap(functools.partial(aside, number=2 + number))(keys)
            action, state = rival.replaced(spaces, action, seen, before, own_keys)
            theirs.append(state)
        return carry._replace(hidden_state=after, theirs=tuple(theirs)), action, extras

    def _rollout(
        self, players: Players, start: Carry, key: Array, noise: Array
    ) -> tuple[Carry, Rollout, Any]:
        config, spec, copies, network = self._config, self._spaces.spec, self._training, players[0]
        rows, env = (config.rollout_length, config.envs), jnp.arange(config.envs, dtype=jnp.int32)
        acting, stepping = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"))
        if noise is None:
            noise = jax.random.uniform(acting, (*rows, network.noise_size), minval=2**-24)

        def row(carry: Carry, given: tuple[jax.Array, jax.Array]) -> tuple[Carry, Any]:
            noise_t, keys = given
            acted, action, extras = self._acted(players, carry, Exploration(noise_t, env), keys)
            moved, *paid = copies.stepped(acted, action, keys)
            then = chosen(carry.last, _begun(copies, players, keys), moved)
            paid = without(paid, carry.last)
            return then, (then._replace(env=[], hidden_state=None, theirs=()), action, extras, paid)

        with targeting(self._threads):
            end, (later, action, extras, (reward, signals)) = jax.lax.scan(
                row, start, (noise, jax.random.split(stepping, rows))
            )
            seen, *flags = jax.tree.map(
                lambda a, b: jnp.concatenate([a[None], b]), start[1:5], later[1:5]
            )
            reward = reward.clip(-1, 1) if config.clip_rewards else reward
            rollout = Rollout(Observation(spec.names, seen), action, reward, *flags, extras, env)  # type: ignore[call-arg]
            rollout = rollout._replace(memory=start.hidden_state, signals=signals)
            ending = rollout._replace(observation=Observation(spec.names, end.seen))
            final = network.final_extras(from_origins(spec.origins, ending), end.hidden_state)
        accounts = self._accounts(rollout, later)
        return end, rollout if final is None else rollout._replace(extras=final), accounts

    def _accounts(self, rollout: Rollout, later: Carry) -> tuple[Any, ...]:
        """Whether its values are sound, its steps, its episodes' `Totals`, and its finite keys."""
        (most_seen, most_paid), agents = self._config.limits, self._spaces.spec.agents
        pairs = [*((x, most_seen) for x in rollout.observation), (rollout.reward, most_paid)]
        is_sound = jnp.stack(
            [(jnp.abs(x) < most).all() for x, most in pairs if x.dtype.kind == "f"]
        ).all()
        values = {"return": later.total, "length": later.length.astype("f")}
        if agents:
            values |= {"return": later.total.mean(-1), "total_return": later.total.sum(-1)}
            values |= {f"{name}/return": later.total[..., i] for i, name in enumerate(agents)}
        values |= {f"info/{k}": x for k, x in self._training.measured(later).items()}
        counted = {name: later.last & jnp.isfinite(x) for name, x in values.items()}
        totals = {k: (jnp.where(x, values[k], 0).sum(), x.sum()) for k, x in counted.items()}
        are_finite = jax.tree.map(jnp.isfinite, rollout.signals) | self._training.are_finite(later)
        return is_sound, rollout.valid.sum(), totals, jax.tree.map(jnp.all, are_finite)

    def _episodes(
        self, players: Players, numbers: jax.Array, samples: bool, most: Array
    ) -> tuple[Any, ...]:
        """Each seed's return and length, whether it ended, its observations' sum, its measures.

        Unless someone draws actions, they are those of `covey eval`.
        """
        config = self._config
        with jax.ensure_compile_time_eval():
            copies = CompiledCopies(config.eval_env(), self._spaces, config.log_info, True)
        keys_at = functools.partial(jax.vmap(key_of, (0, None)), numbers)

        def later(standing: tuple[jax.Array, Carry, jax.Array]) -> tuple[Any, ...]:
            t, carry, digest = standing
            keys = keys_at(t + 1)
            exploration = (
                drawn(players[0], jax.vmap(lambda k: aside(k, 1))(keys)) if samples else None
            )
            acted, action, _ = self._acted(players, carry, exploration, keys)
            moved = copies.stepped(acted, action, keys)[0]
            shown = sum(jax.vmap(jnp.sum)(x.astype(jnp.float32)) for x in carry.seen)
            # A NaN spreads to the return.
            moved = moved._replace(total=jax.vmap(jnp.add)(moved.total, 0 * shown))
            return t + 1, chosen(carry.last, carry, moved), digest + jnp.where(carry.last, 0, shown)

        def goes_on(standing: tuple[Any, ...]) -> jax.Array:
            t, carry, _ = standing
            return (t < jnp.minimum(copies.limit or EVALUATION_CAP, most)) & ~carry.last.all()

        with targeting(self._threads):
            start = jnp.int32(0), _begun(copies, players, keys_at(0)), jnp.zeros(len(numbers))
            _, end, digest = jax.lax.while_loop(goes_on, later, start)
        are_finite = jax.tree.map(jnp.all, copies.are_finite(end))
        return end.total, end.length, end.last, digest, copies.measured(end), are_finite


def _scans_for(config: WorkerConfig, threads: int, mapped_runs: int) -> _Scans:
    if not compilation.is_in_sweep:
        return _Scans(config, threads, mapped_runs)
    shared = pack(replace(config, seed=0, opponents={}, noise_color=0.0))
    key = shared, threads, mapped_runs, imports.imported_files()
    if key not in _kept:
        _kept.clear()
        _kept[key] = _Scans(config, threads, mapped_runs)
    return _kept[key]


def _begun(copies: CompiledCopies, players: Players, keys: jax.Array) -> Carry:
    network, rivals = players
    return copies.begun(keys)._replace(
        hidden_state=network.torso.empty_memory(len(keys)),
        theirs=tuple(x.network and x.network.torso.empty_memory(len(keys)) for x in rivals),
    )


def _refuse_unmeasured(env: str, are_finite: dict[str, Any]) -> None:
    for name, is_finite in are_finite.items():
        if not is_finite:
            raise RunError(
                f"{env} gave a NaN or infinite value for {name} in its info. {NOT_FINITE}"
            )
