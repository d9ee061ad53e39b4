"""Prints docs/api.md, from the signatures and docstrings of the names in each public module's __all__."""

import ast
import importlib
import inspect
import re
import textwrap

MODULES = ("rotdet", "rotdet.models", "rotdet.ops", "rotdet.nn", "rotdet.geometry")


def format_docstring(node):
    """Convert double backticks and an Args section to Markdown."""
    text, _, arguments = (ast.get_docstring(node) or "").replace("``", "`").partition("Args:\n")
    items = re.sub(r"^(\w+):", r"- `\1`:", textwrap.dedent(arguments), flags=re.MULTILINE)
    return [part.strip() for part in (text, items) if part]


def format_signature(name, function):
    """Return the call, with defaults and without annotations or self."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(function.args))})"


def format_class(name, node, source):
    methods = {item.name: item for item in node.body if isinstance(item, ast.FunctionDef)}
    parts = [f"### `{format_signature(name, methods['__init__']) if '__init__' in methods else name}`"]
    parts += format_docstring(node)
    lines = source.splitlines()
    if fields := [lines[item.lineno - 1].strip() for item in node.body if isinstance(item, ast.AnnAssign)]:
        parts.append("\n".join(["```python", *fields, "```"]))
    for method_name, method in methods.items():
        if ast.get_docstring(method) and (method_name == "__call__" or not method_name.startswith("_")):
            is_property = any("property" in ast.unparse(decorator) for decorator in method.decorator_list)
            title = f"{name}.{method_name}"
            parts += [f"#### `{title if is_property else format_signature(title, method)}`", *format_docstring(method)]
    return parts


def generate_reference():
    parts = ["# API reference", "Generated from the docstrings by `make docs`."]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## {module.__name__}", module.__doc__.strip().replace("``", "`")]
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value):
                source = inspect.getsource(value)
                node = ast.parse(source).body[0]
                if inspect.isclass(value):
                    parts += format_class(name, node, source)
                else:
                    parts += [f"### `{format_signature(name, node)}`", *format_docstring(node)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(generate_reference(), end="")
