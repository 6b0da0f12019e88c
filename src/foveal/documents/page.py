"""What reading a page gives. Journals store it as JSON, so a new field needs a default."""

from dataclasses import dataclass, field
from typing import Literal

from foveal.parsers.elements import Element


@dataclass
class ReadPage:
    number: int
    source: Literal["layer", "model", "blank", "failed"]
    """Where most of its characters came from. A page that failed has its error among its problems."""
    width: int = 0
    height: int = 0
    """In pixels, as it was drawn and then turned."""
    turn: Literal[0, 90, 180, 270] = 0
    """The degrees by which the drawn page was turned counterclockwise, to stand upright."""
    elements: list[Element] = field(default_factory=list)
    """In reading order. A caption stands beside its table or picture."""
    problems: list[str] = field(default_factory=list)
    """Why a person should look at the page. Each is a clause without a full stop."""
    is_incomplete: bool = False
    """Whether some of what the page shows may be missing from the elements."""
    loops: int = 0
    seconds: float = 0.0
