"""A `Watch` that only records its calls."""

from contextlib import contextmanager


class QuietWatch:
    """`on_check` may raise, as the real one does when the server dies."""

    def __init__(self, on_check=lambda: None):
        self.check = on_check
        self.beats = 0
        self.lines = []
        self.windows = 0

    def beat(self):
        self.beats += 1

    def progress(self, text):
        self.lines.append(text)

    @contextmanager
    def measuring(self):
        self.windows += 1
        yield
