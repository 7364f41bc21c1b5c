"""Describe the commands and the Python names as data, and find the changes to them that would break a caller."""

import inspect
from pkgutil import resolve_name

import typer.main

import nextstate
from nextstate.cli.main import app

# What the manual imports besides `nextstate.__all__`. Only what it shows of these is public, and uses.py runs that.
MANUAL_IMPORTS = [
    "nextstate.data.prepared:Prepared",
    "nextstate.endpoint.client:Endpoint",
    "nextstate.envs.environment:Opening",
    "nextstate.envs.policy:Move",
    "nextstate.envs.policy:WORDS",
    "nextstate.envs.real:RealEnvironment",
    "nextstate.envs.sandbox:Sandbox",
    "nextstate.kernels.paths:kernel_paths",
]
_MADE_BY_NEXTSTATE = {"Episode"}  # users never call these constructors


def commands():
    """For each command, its parameters: flags under each of their names, and arguments under their position."""
    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        described[name] = {
            key: _cli_parameter(each)
            for each in command.params
            for key in ([f"#{arguments.index(each)}"] if each in arguments else [*each.opts, *each.secondary_opts])
        }
    return described


def _cli_parameter(parameter):
    described = {"required": True} if parameter.required else {"default": repr(parameter.default)}
    described["switch"] = bool(getattr(parameter, "is_flag", False))
    if parameter.multiple or parameter.nargs == -1:
        described["many"] = True
    return described


def python_names():
    """For each name in `__all__`, and each public member that nextstate gives such a class, its parameters."""
    described = {}
    for name in nextstate.__all__:
        value = getattr(nextstate, name)
        described[name] = {} if name in _MADE_BY_NEXTSTATE else parameters(value)
        if not inspect.isclass(value):
            continue
        ours = [base for base in value.__mro__ if base.__module__.startswith("nextstate")]
        for member in sorted({member for base in ours for member in vars(base)}):
            if not member.startswith(("_", "model_")) or member in ("__enter__", "__exit__"):
                method = getattr(value, member)
                called = inspect.isroutine(method) and not member.startswith("_")
                described[f"{name}.{member}"] = parameters(method) if called else {}
    return described


def parameters(function):
    try:
        signature = inspect.signature(function).parameters.values()
    except ValueError:  # an exception without a constructor of its own
        return {}
    described = {}
    for position, each in enumerate(signature):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            described["*" if each.kind == each.VAR_POSITIONAL else "**"] = {}
            continue
        described[each.name] = {"required": True} if each.default is each.empty else {"default": repr(each.default)}
        if each.kind != each.KEYWORD_ONLY:
            described[each.name]["position"] = position
        if each.kind != each.POSITIONAL_ONLY:
            described[each.name]["keyword"] = True
    return described


def describe():
    for name in MANUAL_IMPORTS:
        resolve_name(name)
    return {"commands": commands(), "python": python_names(), "imports": MANUAL_IMPORTS}


def breaks(old, new):
    """List the changes between two tables of callables that break a call which worked. Additions break none."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        if name in _MADE_BY_NEXTSTATE:
            continue
        found += [f"{name}: {key} is gone" for key in old[name] if key not in new[name]]
        for key, now in new[name].items():
            before = old[name].get(key, {})
            if now.get("required") and not before.get("required"):
                found.append(f"{name}: {key} is now required")
            found += [
                f"{name}: the {fact} of {key} was {value}, and is now {now.get(fact)}"
                for fact, value in before.items()
                if fact != "required" and now.get(fact) != value
            ]
    return sorted(found)
