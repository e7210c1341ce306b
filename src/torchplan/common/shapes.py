"""How a tensor's sizes and layout are written."""

from typing import Literal

Layout = Literal["contiguous", "channels_last"]
Shape = tuple[int, ...]
