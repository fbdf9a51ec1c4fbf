from support.clock import fast_clock
from support.supervised import scenario

__all__ = ["fast_clock", "scenario"]
