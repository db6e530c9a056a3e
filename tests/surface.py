"""What a program can use of the installed accel_train. At a release, run this and add its output to `fixtures/`."""

import ast
import importlib
import inspect
import json

PACKAGES = ["accel_train", *(f"accel_train.recipes.{name}" for name in ("flow", "jepa", "pointmap", "triplane"))]


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("accel_train")


def arguments(function):
    """As in a signature, where `*` precedes those that go by keyword. `=` marks those that may be left out."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...) for p in parameters]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "").replace(",", "")


def attributes(kind):
    """Those that our classes declare, or assign to `self`."""
    names = set()
    for base in filter(is_ours, kind.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    return sorted(name for name in names if not name.startswith("_"))


def surface():
    calls, members = {}, {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            public, path = getattr(package, name), f"{package.__name__}.{name}"
            if not inspect.isclass(public):
                calls[path] = arguments(public)
                continue
            members[path] = " ".join(attributes(public))
            for member, method in inspect.getmembers(public, inspect.isroutine):
                if is_ours(method) and (member == "__init__" or not member.startswith("_")):
                    calls[f"{path}.{member}"] = arguments(method)
    return {"calls": calls, "attributes": members}


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
