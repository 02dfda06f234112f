"""From a plant's logs to a dataset, and from that to a policy."""

import datetime
import json
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest

import covey
from covey.cli.main import main

import harness

pytest.importorskip("duckdb")
minari = pytest.importorskip("minari")

COLUMNS = {"observation": ["level", "débit m³/h"], "action": "valve", "reward": "gain"}
HEADER = ["time", "level", "débit m³/h", "valve", "gain"]
START = datetime.datetime(2026, 1, 12, 23, 57)
ROWS = [
    [START + datetime.timedelta(minutes=i + 5 * (i > 3)), i + 0.5, 1000.25 * i, i % 3 / 4, -i]
    for i in range(7)
]


def written(header=HEADER, rows=ROWS, comma=",", date="%Y-%m-%d %H:%M:%S", edit=str, name="a.csv"):
    cells = [header, *([row[0].strftime(date), *map(str, row[1:])] for row in rows)]
    text = edit("".join(comma.join(row) + "\n" for row in cells))
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def episodes(*logs, **options):
    out = f"data{len(list(Path().glob('data*')))}"
    covey.import_logs(*logs, **COLUMNS | {"time": "time", "out": out} | options)
    every = minari.MinariDataset(f"{out}/data").iterate_episodes()
    keys = ("observations", "actions", "rewards", "terminations", "truncations")
    return [jax.tree.map(np.ndarray.tolist, [getattr(x, key) for key in keys]) for x in every]


RIGHT = [
    [
        [[i + 0.5, 1000.25 * i] for i in own],
        [[i % 3 / 4] for i in own[:-1]],
        [-i for i in own[:-1]],
        [False] * (len(own) - 1),
        [False] * (len(own) - 2) + [True],
    ]
    for own in (range(4), range(4, 7))
]


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ({}, {}),
        ({"rows": ROWS[::-1]}, {}),
        ({"comma": ";", "edit": lambda x: "\ufeff" + x.replace("\n", "\r\n\r\n")}, {}),
        ({"comma": "\t", "edit": lambda x: x.encode("utf-16")}, {"encoding": "utf-16"}),
        ({"edit": lambda x: x.encode("latin-1")}, {"encoding": "latin-1"}),
        ({"edit": lambda x: "Plant 4, export of Monday\n\n" + x + "\n\n"}, {}),
        ({"comma": ";", "edit": lambda x: "Plant 4;;;;\n;;;;\n" + x + ";;;;\n"}, {}),
        ({"comma": ", ", "header": ["TIME", "Level ", "Debit  M3/h", " valve", "Gain"]}, {}),
        (
            {"comma": ";", "edit": lambda x: "Plant\n" + x.replace(".", ",")},
            {"decimal_comma": True},
        ),
        ({"date": "%d/%m/%Y %H:%M"}, {}),
        ({"date": "%m/%d/%y %I:%M:%S %p"}, {}),
        ({"date": "%d.%m.%Y %H:%M:%S"}, {}),
        ({"date": "%d-%b-%y %H:%M:%S"}, {}),
        ({"date": "%Y-%m-%dT%H:%M:%S+02:00"}, {}),
        ({"date": "%Y/%m/%d %H:%M"}, {}),
        ({"date": "%Y-%m-%d %I:%M:%S %p"}, {}),
        ({"edit": lambda x: "# export\n" + x}, {"missing": "-999"}),
        (
            {"edit": lambda x: x.replace("\n", "\r\n  \n", 3).encode("cp1252")},
            {"encoding": "cp1252"},
        ),
        ({"name": "a [1].csv"}, {}),
        ({}, {"reward": lambda level: 0.5 - level}),
        ({}, {"reward": lambda debit_m3_h: -debit_m3_h / 1000.25, "bounds": {"valve": (0, 1)}}),
        ({}, {"reward": lambda row: 0.5 - row["Level"]}),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_dataset(how, options):
    assert episodes(written(**how), **options) == RIGHT


def test_so_do_other_kinds_of_table_and_several_at_once():
    import openpyxl
    import pyarrow as pa
    import pyarrow.parquet

    table = pa.table(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True)))
    pa.parquet.write_table(table, "a.parquet")
    book = openpyxl.Workbook()
    for row in [["Plant 4"], [], HEADER, *ROWS]:
        book.active.append(row)
    book.create_sheet("notes").append(["Nothing here."])
    book.save("a.xlsx")
    halves = written(rows=ROWS[2:]), written(rows=ROWS[:2], name="b.csv", comma=";")
    for logs in ([table], ["a.parquet"], ["a.xlsx"], halves, [table.to_pandas().set_index("time")]):
        assert episodes(*logs) == RIGHT
    assert episodes("a.xlsx", decimal_comma=True) == RIGHT
    later = [[row[0] + datetime.timedelta(seconds=25), *row[1:]] for row in ROWS]
    assert episodes(written(), written(rows=later, name="b.csv")) == RIGHT * 2


@pytest.mark.parametrize(
    ("lines", "options", "rewards", "terminations"),
    [
        ("0,.5,True 1,1.5,False 2,1,False", {"reward": lambda r: -10 * r}, [[-10, 0]], [False]),
        (
            "0,.5,90 1,1.5, 2,1,70 3,1,0",
            {"reward": lambda row: max(0, row.r - 80)},
            [[10], [0]],
            [False] * 2,
        ),
        ("0,.5,0 1,1.5,0 2,,1", {"terminated": "r"}, [[0, 1]], [True]),
        ("0,.5,a 1,1,a 2,1, 3,1,a 4,1,a", {"episode": "r"}, [[0], [3]], [False] * 2),
    ],
)
def test_flags_and_empty_cells_mean_what_they_say(lines, options, rewards, terminations):
    Path("a.csv").write_text("\n".join(["x,u,r", *lines.split()]))
    found = episodes("a.csv", observation="x", action="u", time=None, **{"reward": "x"} | options)
    assert ([x[2] for x in found], [x[3][-1] for x in found]) == (rewards, terminations)


def test_every_row_is_a_step_or_is_counted(capfd):
    lines = ["unit,mode,x,u,r,end", "b,on,1,0,1,0", "a,off,2,1,2,0", "b,on,3,2,3,1", "a,on,4,,,"]
    lines += ["a,on,Bad,1,5,0", "a,on,6,1,6,0", "b,off,7,0,7,0", "b,on,8,0,8,0", ",on,9,0,9,0"]
    Path("a.csv").write_text("\n".join(lines))
    line = "import a.csv --observation mode x --action u --reward r --episode unit --terminated end"
    assert main([*line.split(), "--missing", "Bad", "--out", "data", "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert (found["episodes"], found["steps"], list(found["unused"].values())) == (3, 4, [2, 2, 1])
    dataset = minari.MinariDataset("data/data")
    assert dataset.action_space == gym.spaces.Discrete(3)
    assert [(x.observations["mode"].tolist(), x.terminations.tolist()) for x in dataset] == [
        ([0, 1], [False]),
        ([1, 1, 1], [False, True]),
        ([0, 1], [False]),
    ]
    assert main([*line.split(), "--missing", "Bad", "--out", "other"]) == 0
    assert "0 is off, 1 is on" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("how", "options", "words"),
    [
        ({}, {"action": "valves"}, "a.csv has no column valves. Did you mean valve"),
        ({"rows": [*ROWS, ROWS[1]]}, {}, "a.csv, row 9, column time: .* also in a.csv, row 3"),
        (
            {"edit": lambda x: "Plant\n\n" + x.replace(",2.5,", ",I/O Timeout,")},
            {},
            "a.csv, row 6, column level: 'I/O Timeout' is no number.*--missing",
        ),
        ({"comma": ";", "edit": lambda x: x.replace(".", ",")}, {}, "row 2.*--decimal-comma"),
        ({"comma": ";"}, {"decimal_comma": True}, "'0.5' is no number"),
        ({"rows": ROWS[:3], "date": "%d/%m/%Y %H:%M"}, {}, "--day-first"),
        ({"date": "%d/%m/%Y %H:%M"}, {"day_first": False}, "row 5.*no date with the month first"),
        ({"date": "Monday"}, {}, "row 2, column time: 'Monday' is no number and no date"),
        ({"edit": lambda x: x.encode("latin-1")}, {}, "--encoding"),
        (
            {"edit": lambda x: x.replace(",2.5,", ",inf,")},
            {},
            "row 4, column level: it is infinite",
        ),
        ({"edit": lambda x: x.replace(",2.5,", ",2,5,")}, {}, "a.csv"),
        ({"edit": lambda x: ""}, {}, "a.csv.* empty"),
        ({"rows": []}, {}, "no rows"),
        ({"edit": lambda x: x + x.replace("\n", ",9\n") * 2}, {}, "cells changes at about row 9"),
        ({"edit": lambda x: x + "End of report"}, {}, "footer"),
        ({}, {"bounds": {"valve": "0:0.3"}}, "from 0 to 0.5, beyond its --bounds"),
        ({}, {"bounds": {"valve": "0..:1"}}, "--bounds takes COLUMN=LOW:HIGH"),
        ({}, {"reward": lambda level, gian: 0}, "Did you mean gain"),
        ({}, {"reward": lambda gain: 1 / gain}, "ZeroDivisionError"),
    ],
)
def test_a_bad_log_is_refused_with_its_place_and_leaves_nothing(how, options, words):
    with pytest.raises(covey.UsageError, match=words):
        episodes(written(**how), **options)
    assert [path.name for path in Path().iterdir()] == ["a.csv"]


class Heater(gym.Env):
    """Power costs now, and pays in the next step. So the best is a power of 3, or the option 2."""

    observation_space = gym.spaces.Box(280, 300, (1,))

    def __init__(self, is_choice=False):
        self.action_space = gym.spaces.Discrete(3) if is_choice else gym.spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        self.kelvin, self.t = 290.0, 0
        return np.float32([self.kelvin]), {}

    def step(self, action):
        power = float(np.ravel(action)[0])
        reward = 1000 + 6 * (self.kelvin - 290) / 0.9 - power**2
        self.kelvin, self.t = 290 + power, self.t + 1
        return np.float32([self.kelvin]), reward, False, self.t == 20, {}


def logged(is_choice=False, noise=1.0):
    import pyarrow as pa

    env, rng, rows = Heater(is_choice), np.random.default_rng(0), []
    for day in range(100):
        seen, _ = env.reset()
        for _ in range(20):
            power = np.clip(1.5 + noise * rng.normal(), 0, 4)
            power = rng.choice(3, p=[0.6, 0.3, 0.1]) if is_choice else power
            row = {"day": day, "kelvin": float(seen[0]), "kW": power}
            seen, row["gain"], *_ = env.step(power)
            rows.append(row)
    columns = {"observation": "kelvin", "action": "kW", "reward": "gain", "episode": "day"}
    return covey.import_logs(pa.Table.from_pylist(rows), **columns, out=f"logs{noise}")


SHORT = {"envs": 640, "batch_size": 64, "hidden": [32, 32], "gamma": 0.9, "quiet": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "is_choice", "least", "most"),
    [("iql", True, 2, 2), ("iql", False, 2.2, 3.3), ("td3bc", False, 2.1, 2.35)],
)
def test_it_beats_the_logs_with_no_environment(algorithm, is_choice, least, most):
    """TD3+BC's loss is least where (a - 1.55) / 0.87 = 1.5 * 2 * (3 - a) / 2.9: at 2.24.

    It adds noise of 0.43 to the next action, which is worth 6a - a². So its targets alone have a
    spread of 0.9 * hypot(1.52 * 0.43, √2 * 0.43²) = 0.63, which no critic can predict.
    """
    run = covey.train(algorithm, dataset=logged(is_choice), updates=3000, out="run", **SHORT)
    assert least <= run.policy.act([291.0]) <= most
    assert (run.steps, run.eval_return, run.verdict) == (3000, None, None)
    noise = 0.63 if algorithm == "td3bc" else 0
    assert 0.9 * noise < run.held_out["td_error"] < np.hypot(noise, 0.5)
    assert run.held_out["other_choice" if is_choice else "action_distance"] > 0.8
    assert covey.evaluate(run, Heater, env_arg={"is_choice": is_choice}).mean > 20_130


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["iql", "bc"])
def test_with_no_environment_it_resumes_exactly_claims_no_score_and_keeps_names(algorithm, capfd):
    line = f"train {algorithm} --dataset {logged().out} --hidden 8 --envs 16 --batch-size 8"
    line += " --decay-steps 999"
    assert main(f"{line} --updates 256 --out whole".split()) == 0
    assert "the policy has no score" in capfd.readouterr().err
    assert main(f"{line} --updates 100 --out parts".split()) == 0
    covey.resume("parts", updates=256)
    assert harness.weights("parts") == harness.weights("whole")
    assert covey.load("whole").columns == {"observation": {"kelvin": None}, "action": {"kW": None}}
    covey.export("whole", c="policy.c")
    assert "column 0 of the action: kW" in Path("policy.h").read_text()
    for call in (covey.evaluate, covey.diagnose):
        with pytest.raises(covey.UsageError, match="logs alone"):
            call("whole")
    assert main(f"{line} --against random".split()) == 2
    assert "--against needs an environment" in capfd.readouterr().err


@pytest.mark.slow
def test_with_an_environment_there_is_a_verdict_and_sac_goes_on():
    options = SHORT | {"dataset": logged(), "updates": 2000, "workers": 0}
    run = covey.train("iql", Heater, **options, against=lambda _: [1.5], out="logs")
    assert run.verdict["against"]["verdict"] == "better"
    online = harness.train(Heater, "online", "sac", init_from=run, hidden=[32, 32])
    assert online.policy.act([291.0]) == pytest.approx(run.policy.act([291.0]), abs=0.05)


class Masked(gym.Env):
    """Option 2 pays most, and is allowed in the second state only. An episode pays 3 at best."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        assert action < 2 or self.state
        is_over, self.state = self.state == 1, 1
        return 1, float(action), is_over, False, {"action_mask": np.int8([1, 1, 1])}


@pytest.mark.slow
def test_iql_keeps_to_a_mask_and_values_a_termination():
    covey.record("random", Masked, episodes=100, out="data")
    run = covey.train("iql", dataset="data", updates=2000, out="run", **SHORT, expectile=0.99)
    assert covey.evaluate(run, Masked).mean == 3
    assert run.metrics[-1]["learn/q"] == pytest.approx((0.5 + 0.9 * 2 + 1) / 2, abs=0.15)


def test_a_rare_text_and_a_reward_that_is_observed_are_pointed_out():
    Path("a.csv").write_text("x,u\n" + "1,on\n2,off\n1,off\n" * 50 + "3,Bad\n")
    first, second = covey.import_logs(
        "a.csv", observation="x", action="u", reward="x", out="d"
    ).notes
    assert ("both observed" in first, "--missing 'Bad'" in second) == (True, True)


def test_logs_of_a_fixed_controller_are_called_so():
    import pyarrow as pa

    x = np.random.default_rng(0).normal(size=(2, 500))
    for noise, notes in {0.01: 1, 0.5: 0}.items():
        table = pa.table({"x": x[0], "u": np.tanh(x[0]) + noise * x[1]})
        found = covey.import_logs(table, observation="x", action="u", reward="u", out=f"{noise}")
        assert ["hardly vary" in each for each in found.notes] == [True] * notes
