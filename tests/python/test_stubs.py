"""The stub of the compiled module says what the module does."""

import ast
import re
from pathlib import Path

from radiance_oracle import _native


def compare(body, owner):
    definitions = {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    public = {name for name in definitions if not name.startswith("_")}
    variables = {node.target.id for node in body if isinstance(node, ast.AnnAssign)}
    assert {name for name in vars(owner) if not name.startswith("_")} == public | variables
    for name, node in definitions.items():
        bound = getattr(owner, name)
        if isinstance(node, ast.ClassDef):
            compare(node.body, bound)
        elif not isinstance(bound, property):
            arguments = re.findall(r"\b(?!arg\d*:)(\w+): ", bound.__doc__.splitlines()[0])
            assert arguments == [argument.arg for argument in node.args.args if argument.arg != "self"]


def test_names_and_arguments_agree():
    compare(ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text()).body, _native)
