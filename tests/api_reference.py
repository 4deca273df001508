"""Writes docs/api.md from the public docstrings: `python -m tests.api_reference`."""

import inspect
import re
from pathlib import Path

import griffe

from tests.public_api import MODULES, import_or_skip, is_ours

COMMAND = "python -m tests.api_reference"
PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = f"""\
# API reference

These names are public, and every other module is internal. The examples assume `import mlrt` and
`import numpy as np`. A default of `...` marks an argument that may be left out, and for which
`None` has a meaning of its own. `{COMMAND}` generates this page from the docstrings.
"""
# The sections for the names in `mlrt`. Each other public module is one section.
TOPICS = {
    "Programs": "load parse from_torch Program Runnable TensorSpec TensorList Items AsyncItems",
    "Tracing": "function Function trace export kernel cond case while_loop map try_call spawn emit"
    " batch_function BatchStatistics",
    "Runtimes": "open_runtime Runtime promise Promise Future Queue RuntimeStatistics CallStatistics"
    " Wait FallbackStatistics",
    "State": "Variable save_checkpoint load_checkpoint",
    "Gradients": "grad value_and_grad vjp jvp stop_gradient GradientTape",
    "Devices and replicas": "devices Device Replicas ParallelTensor to_dlpack from_tensor_proto",
    "Costs and profiles": "cost Estimate profile Profile Explanation Region fit_memory"
    " MemoryReport",
    "Errors": "Error ProgramError MemoryBudgetError InputError TraceError KernelError DeadlineError"
    " OverloadedError DeadlockError BrokenPromiseError QueueClosedError",
}
# Special methods that users call. The others only make an object behave as Python's own do.
SPECIAL_METHODS = {"__call__", "__getitem__"}
LISTS = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}
WIDTH = 100


class Source(str):
    """Text that `inspect` prints as it is, in a signature."""

    __repr__ = str.__str__


def prose(text):
    """Markdown for a docstring's text, with links for the pages that it names."""

    def page_link(match):
        title = (PAGE.parent / match[1]).read_text("utf-8").partition("\n")[0]
        return f"[{title.removeprefix('# ')}]({match[1]})"

    return re.sub(r"docs/([\w-]+\.md)", page_link, text)


def one_line(text):
    return prose(" ".join(text.split()))


def docstring(definition):
    """A docstring's sections, as blocks of Markdown."""
    text = inspect.cleandoc(definition.__doc__)
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in griffe.Docstring(text).parse("google", **options):
        kind = section.kind.value
        if kind == "text":
            yield prose(section.value)
        elif kind in LISTS:
            yield f"**{LISTS[kind]}**"
            yield "\n".join(
                f"- `{getattr(item, 'name', item.annotation)}`: {one_line(item.description)}"
                for item in section.value
            )
        elif kind in ("returns", "yields"):
            [item] = section.value
            words = ": ".join(filter(None, [item.annotation, item.description]))
            yield f"**{kind.title()}:** {one_line(words)}"
        elif kind == "admonition" and section.title == "Example":
            yield f"```pycon\n{section.value.description}\n```"
        else:
            raise ValueError(f"{definition.__qualname__} has a section of unknown kind {kind}")


def parameter_text(parameter):
    if type(parameter.default) is object:
        parameter = parameter.replace(default=Source("..."))
    elif parameter.default is not parameter.empty and inspect.isclass(parameter.default):
        parameter = parameter.replace(default=Source(parameter.default.__name__))
    if isinstance(parameter.annotation, str):
        parameter = parameter.replace(annotation=Source(parameter.annotation))
    return str(parameter)


def signature(name, definition, is_method=False):
    original = inspect.signature(definition)
    parameters = list(original.parameters.values())[is_method:]
    parts = [parameter_text(parameter) for parameter in parameters]
    kinds = [parameter.kind.name for parameter in parameters]
    if "KEYWORD_ONLY" in kinds and "VAR_POSITIONAL" not in kinds:
        parts.insert(kinds.index("KEYWORD_ONLY"), "*")
    if "POSITIONAL_ONLY" in kinds:
        parts.insert(kinds.count("POSITIONAL_ONLY"), "/")
    start = f"async {name}(" if inspect.iscoroutinefunction(definition) else f"{name}("
    end = ")" if inspect.isclass(definition) else f") -> {original.return_annotation}"
    if len(line := start + ", ".join(parts) + end) > WIDTH:
        line = "\n".join([start, *(f"    {part}," for part in parts), end])
    line = re.sub(r"\b_(?=[A-Z][a-z])", "", line)  # Type variables are private, as `_Result` is.
    return f"```text\n{line}\n```"


def members(cls, exported):
    """The methods and properties of a class, but those that an exported base class documents."""
    found = {}
    for owner in reversed(cls.__mro__):
        if is_ours(owner) and (owner is cls or owner not in exported):
            for name, member in vars(owner).items():
                is_public = name in SPECIAL_METHODS or not name.startswith("_")
                is_code = inspect.isroutine(member) or isinstance(member, property)
                is_alias = member in found.values()
                if is_public and is_code and member.__doc__ and not is_alias:
                    found[name] = member
    return found


def class_entry(name, cls, exported):
    if re.search("Args:|Raises:", cls.__doc__):  # Users do not construct the others.
        yield signature(name, cls)
    if bases := [base for base in cls.__bases__ if base in exported or issubclass(base, Exception)]:
        names = [link(exported[x], x) if x in exported else f"`{x.__name__}`" for x in bases]
        yield f"A subclass of {' and '.join(names)}."
    yield from docstring(cls)
    for key, member in members(cls, exported).items():
        title = f"{cls.__name__}.{key}"
        yield f"#### `{title}`"
        if isinstance(member, property):
            yield f"```text\n{title}: {inspect.signature(member.fget).return_annotation}\n```"
        else:
            yield signature(title, getattr(cls, key), is_method=inspect.isfunction(member))
        yield from docstring(member)


def anchor(name, definition):
    """As GitHub makes it from the heading. The word "class" tells `Profile` from `profile`."""
    return "class-" * inspect.isclass(definition) + name.replace(".", "").lower()


def link(name, definition):
    return f"[`{name.rpartition('.')[2]}`](#{anchor(name, definition)})"


def sections():
    """The title of each section, and its definitions by their full names."""
    listed = {title: ("mlrt", names.split()) for title, names in TOPICS.items()}
    listed |= {f"`{name}`": (name, import_or_skip(name).__all__) for name in MODULES[1:]}
    return {
        title: {f"{module}.{name}": getattr(import_or_skip(module), name) for name in names}
        for title, (module, names) in listed.items()
    }


def page():
    index, blocks = ["| section | names |", "|---|---|"], []
    exported = {x: name for section in sections().values() for name, x in section.items()}
    for title, section in sections().items():
        index.append(f"| {title} | {', '.join(link(*item) for item in section.items())} |")
        blocks.append(f"## {title}")
        if title not in TOPICS:
            blocks.append(inspect.getdoc(import_or_skip(title.strip("`"))).partition("\n\n")[0])
        for name, definition in section.items():
            if inspect.isclass(definition):
                blocks += [f"### class `{name}`", *class_entry(name, definition, exported)]
            elif inspect.ismethod(definition):
                blocks += [f"### `{name}`", f"The same as `{definition.__qualname__}`."]
            else:
                blocks += [f"### `{name}`", signature(name, definition), *docstring(definition)]
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(index), *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
