"""What the grid can show. The menus need these names long before there is a grid."""

from typing import Literal, get_args

Measure = Literal["Norm", "Change", "NaN and Inf"]
MEASURES: tuple[Measure, ...] = get_args(Measure)
