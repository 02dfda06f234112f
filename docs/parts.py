"""Write parts.md from the signatures and docstrings of `covey.parts` and of the hooks."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import covey
from covey import parts
from covey.algorithms import on_policy, sac, td3
from covey.networks import policies

PAGE = Path(__file__).with_suffix(".md")
HEAD = """\
# The parts, and what hooks receive

This page lists the *hooks*, which are the methods that a subclass may override, and the building
blocks in `covey.parts`. [Extending Covey](extending.md) shows how to use them. `make parts` writes
this page from the source.

In a shape, T counts a rollout's steps, B its environments, N a batch's rows, L a sequence's steps,
A the numbers in an action, K the critics and M the size of a hidden state. A parameter with no type
is usually an array or a tree of arrays.

`Metrics` is a dict of numbers. The metric named `TD_ERROR`, [N], sets the priorities in replay.
Each `Model` below also has `encoder`, `torso`, `auxiliary` and `variables`.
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
        "make_actor make_critic make_optimizer"
        " make_auxiliary auxiliary_loss init_variables update_variables",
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
# Of these classes the page has only the members that a user needs. The rest serve Covey itself.
ONLY = {
    "Model": "actor critic critics target_actor targets log_alpha choice_log_alpha",
    "Options": "multi_agent uses_masks uses_critic_inputs acts_on_entities takes_limits offline"
    " info_keys reads_state reads_goals signals_of q_values state_values with_clone warm_started"
    " errors following value_limits config_warnings",
    "OffPolicy": "capacity batch_size updates_per_step warmup_steps n_step gamma lag"
    " priority_exponent importance_exponent sequence hidden_size hindsight_share",
    "Spec": "observation action seen reward_shape agents",
    "Field": "name shape dtype choices",
    "Continuous": "size bounded",
    "Choices": "counts",
    "Encoder": "create size __call__ of_rollout including",
    "Inputs": "vector images mask entities",
    "Torso": "create size critic_size __call__ unroll of_whole of_options",
    "Moments": "create standardized including",
    "MLP": "create",
    "DistributionNetwork": "create __call__",
    "Critics": "create __call__ of_options",
    "Support": "atoms limit mean",
    "Optimizer": "direction init apply_gradients",
    "PolicyNetwork": "encoder torso head records_hidden_state",
    "Head": "noise_size greedy explore",
    "TeamEncoder": "of_rollout by_agent including",
    "TeamTorso": "size critic_size __call__",
    "PerAgent": "create each map",
    "TeamPolicy": "create",
}
# The later paragraphs of their docstrings tell how they work inside.
BRIEF = {"Encoder", "Critics", "PolicyNetwork", "of_rollout", "paused", "with_unit_weights"}
UNTOLD_TYPES = {"Any", "Array", "jax.Array", "Tree"}


def outline(thing: Any, name: str | None = None) -> str:
    """Its source without bodies: a function's signature, or a class's fields and public methods."""
    source = textwrap.dedent(inspect.getsource(thing))
    node: Any = ast.parse(source).body[0]
    if isinstance(node, ast.FunctionDef):
        return signature(node)
    name = name or node.name
    lines = [f"class {name}:", *indented(docstring(node) * (name != "Model"))]
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and is_listed(ast.unparse(member.target), name):
            _, mark, comment = source.splitlines()[(member.end_lineno or 0) - 1].partition("  # ")
            if isinstance(member.value, ast.Call):
                member.value = None
            lines += indented(ast.unparse(member) + mark + comment)
        elif isinstance(member, ast.FunctionDef) and is_listed(member.name, name, member):
            lines += indented(signature(member))
    return "\n".join(lines)


def is_listed(member: str, owner: str, method: ast.FunctionDef | None = None) -> bool:
    if owner in ONLY:
        return member in ONLY[owner].split()
    is_described = method is None or bool(docstring(method))
    return member[0] != "_" and is_described


def signature(node: Any) -> str:
    """Without the types that tell nothing. A property is shown as a field."""
    marks, result = list(map(ast.unparse, node.decorator_list)), ast.unparse(node.returns)
    if "property" in marks:
        return f"{node.name}: {result}  # {' '.join(docstring(node)[3:-3].split())}"
    for group in (node.args.posonlyargs, node.args.args, node.args.kwonlyargs):
        for each in group:
            if each.annotation and ast.unparse(each.annotation) in UNTOLD_TYPES:
                each.annotation = None
    head = f"def {node.name}({ast.unparse(node.args)})"
    head += f" -> {result}" * (result not in UNTOLD_TYPES)
    return "\n".join([*(f"@{mark}" for mark in marks), head, *indented(docstring(node))])


def docstring(node: Any) -> str:
    text = ast.get_docstring(node) or ""
    text = text.partition("\n\n")[0] if node.name in BRIEF else text
    return f'"""{text}"""' if text else ""


def indented(text: str) -> list[str]:
    return textwrap.indent(text, "    ").splitlines()


def sections() -> Iterator[tuple[str, list[str]]]:
    for title, (kind, names, model) in HOOKS.items():
        methods = [getattr(kind, name) for name in names.split()]
        yield title, [outline(each) for each in [*[model] * bool(model), *methods]]
    for title, names in SECTIONS.items():
        found = [outline(getattr(parts, name), name) for name in names.split()]
        yield title, found + [outline(policies.Head)] * (title == "Policies")


def page() -> str:
    blocks = (
        f"\n## {title}\n\n```py\n" + "\n\n".join(each) + "\n```\n" for title, each in sections()
    )
    return HEAD + "".join(blocks)


if __name__ == "__main__":
    PAGE.write_text(page())
