import ast
from pathlib import Path

import jax

import jaxrl_transfer as jt

PACKAGE = Path(jt.__file__).parent
LAYERS = [
    "__init__",
    "cli",
    "sweep offline",
    "report interop",
    "agent testing",
    "logs compat",
    "loop",
    "learners envs",
    "models",
    "ops",
    "core",
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts.split()}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                if name.startswith("jaxrl_transfer."):
                    yield name.split(".")[1]


def test_imports_point_one_way():
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), imported)
        for path in PACKAGE.rglob("*.py")
        for imported in imported_parts(path)
    }
    assert ("loop", "core") in edges and ("learners", "envs") not in edges
    assert {(a, b) for a, b in edges if a != b and DEPTH[a] >= DEPTH[b]} == set()


def test_classes_with_the_same_fields_never_share_compiled_code():
    def sibling(number):
        class Sibling(jt.PyTree):
            scale: float

            def __call__(self):
                return self.scale * number

        return Sibling(1.0)

    call = jax.jit(lambda tree: tree())
    assert [call(sibling(number)) for number in range(40)] == list(range(40))
