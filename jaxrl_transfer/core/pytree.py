"""Frozen dataclasses that JAX can trace, and the two kinds of field that they declare."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import jax


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that changes a shape or a code path, so that each value compiles its own program."""
    return dataclasses.field(default=default, metadata={"static": True})


def setting(
    default: Any = dataclasses.MISSING,
    *,
    doc: str,
    static: bool = False,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> Any:
    """A field that users set in a sweep file. `settings.build` enforces its type and range."""
    limits = {"least": least, "above": above, "most": most, "below": below}
    return dataclasses.field(default=default, metadata={"doc": doc, "static": static, **limits})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class PyTree:
    """Subclasses become frozen dataclasses whose fields are leaves unless marked static."""

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]

        def flatten(node: PyTree) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(node, n) for n in traced], tuple(getattr(node, n) for n in fixed)

        def flatten_with_keys(node: PyTree) -> tuple[list[Any], tuple[Any, ...]]:
            children, values = flatten(node)
            return list(zip(map(jax.tree_util.GetAttrKey, traced), children, strict=True)), values

        def unflatten(values: tuple[Any, ...], children: Iterable[Any]) -> PyTree:
            node = object.__new__(cls)
            vars(node).update(zip(fixed + traced, (*values, *children), strict=True))
            return node

        # With `register_dataclass`, two classes with the same fields have equal tree structures,
        # and jit can then run one's code for the other.
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def validate(self) -> None:
        """Raise `UserError` for settings that are valid alone and not together. Never traced."""
