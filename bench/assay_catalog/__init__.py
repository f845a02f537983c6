"""What a catalog is written with. docs/operators.md and docs/catalog.md explain how."""

from .arguments import Floats, Labels, Mask, Number, OneOf
from .operators import operator
from .record import Bound
from .sizes import Size

__all__ = ["Bound", "Floats", "Labels", "Mask", "Number", "OneOf", "Size", "operator"]
