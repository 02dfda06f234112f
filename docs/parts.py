"""Write parts.md from the signatures and docstrings of `covey.parts` and of the hooks."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import covey
from covey import parts
from covey.algorithms import agents, on_policy, sac, td3

PAGE = Path(__file__).with_suffix(".md")
HEAD = """\
# The parts, and what hooks receive

This lists `covey.parts` and the methods that a subclass may override.
[Extending Covey](extending.md) shows their use. `make parts` writes this page from the source.

In a shape, T counts a rollout's steps, B its environments, N a batch's rows, L a sequence's steps,
A the numbers of an action, K the critics and M the size of a hidden state. `TD_ERROR` names the
metric, [N], that sets priorities in replay. `Metrics` is a dict of numbers.
"""
SECTIONS = {
    "An algorithm": "Options Algorithm Progress OnPolicy OffPolicy IntrinsicReward",
    "Spaces": "Spec Field Continuous Choices Mixed",
    "Experience": "Observation Rollout Transitions Sequences gae vtrace",
    "From experience to a loss": "perception Encoder Inputs EntityInputs Torso Features"
    " features_of unrolled encoded batch_of Batch Targets Sample masked_mean Moments reward_factor",
    "Networks": "MLP DistributionNetwork Critics QNetwork Support with_batch_norm calibrated"
    " tracking with_unit_weights Optimizer polyak_update every",
    "Policies": "PolicyNetwork Exploration SamplingHead DeterministicHead EpsilonGreedyHead"
    " best_action",
    "Several agents": "TeamEncoder TeamTorso PerAgent TeamPolicy",
    "Wrappers": "old_gym",
}
HOOKS: dict[str, tuple[Any, str, Any]] = {
    "Hooks of every actor and critic": (
        covey.PPO,
        "make_actor make_critic make_optimizer "
        + " ".join(
            name for name in vars(agents.Hooks) if "auxiliary" in name or "variables" in name
        ),
        None,
    ),
    "Hooks of PPO, IPPO and MAPPO": (
        covey.PPO,
        "advantages make_targets policy_loss value_loss loss",
        on_policy.Model,
    ),
    "Hooks of SAC": (covey.SAC, "target critic_loss actor_loss", sac.Model),
    "Hooks of TD3 and DDPG": (covey.TD3, "target critic_loss actor_loss", td3.Model),
    "Hooks of DQN and Ape-X": (covey.DQN, "target critic_loss", None),
}


def outline(thing: Any, name: str | None = None) -> str:
    """Its source without bodies: a function's signature, or a class's fields and public methods."""
    source = textwrap.dedent(inspect.getsource(thing))
    node: Any = ast.parse(source).body[0]
    if isinstance(node, ast.FunctionDef):
        return signature(node)
    lines = [f"class {name or node.name}:", *indented(docstring(node))]
    for member in node.body:
        if isinstance(member, ast.AnnAssign):
            _, mark, comment = source.splitlines()[(member.end_lineno or 0) - 1].partition("  # ")
            if isinstance(member.value, ast.Call):
                member.value = None
            lines += indented(ast.unparse(member) + mark + comment)
        elif isinstance(member, ast.FunctionDef) and is_listed(member):
            lines += indented(signature(member))
    return "\n".join(lines)


def is_listed(method: ast.FunctionDef) -> bool:
    is_public = method.name[0] != "_" or method.name == "__call__"
    return is_public and (bool(docstring(method)) or method.name in ("create", "__call__"))


def signature(node: ast.FunctionDef) -> str:
    marks = [f"@{ast.unparse(each)}" for each in node.decorator_list]
    head = f"def {node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
    return "\n".join([*marks, head, *indented(docstring(node))])


def docstring(node: Any) -> str:
    text = ast.get_docstring(node)
    return f'"""{text}"""' if text else ""


def indented(text: str) -> list[str]:
    return textwrap.indent(text, "    ").splitlines()


def sections() -> Iterator[tuple[str, list[str]]]:
    for title, (kind, names, model) in HOOKS.items():
        methods = [getattr(kind, name) for name in names.split() if name[0] != "_"]
        yield title, [outline(each) for each in [*[model] * bool(model), *methods]]
    for title, names in SECTIONS.items():
        yield title, [outline(getattr(parts, name), name) for name in names.split()]


def page() -> str:
    blocks = (
        f"\n## {title}\n\n```py\n" + "\n\n".join(each) + "\n```\n" for title, each in sections()
    )
    return HEAD + "".join(blocks)


if __name__ == "__main__":
    PAGE.write_text(page())
