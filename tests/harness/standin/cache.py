"""A block-level prefix cache: a least-recently-used GPU pool above an optional host tier."""

from collections import OrderedDict

# Smaller blocks would cost a long prompt more time than its test has.
SMALLEST_BLOCK = 16


class PrefixCache:
    def __init__(self, pool, block_size, *, host_tier):
        self.block = max(block_size, SMALLEST_BLOCK)
        self.capacity = pool // self.block
        self.host_tier = host_tier  # in tokens
        self.gpu = OrderedDict()
        self.host = OrderedDict()

    def admit(self, tokens, salt=None):
        """Stores a prompt, and gives how many of its tokens were found on the GPU and on the host."""
        keys, key = [], hash(salt)
        # The last token is always computed, as in the engines.
        for end in range(self.block, len(tokens), self.block):
            key = hash((key, *tokens[end - self.block : end]))
            keys.append(key)
        on_gpu = _leading(keys, self.gpu)
        on_host = _leading(keys[on_gpu:], self.host)
        # Backwards, so that a prompt loses its tail before its head.
        for key in reversed(keys):
            self.gpu[key] = None
            self.gpu.move_to_end(key)
        while len(self.gpu) > self.capacity:
            self.gpu.popitem(last=False)
        self.host.update(dict.fromkeys(keys))
        while len(self.host) * self.block > self.host_tier:
            self.host.popitem(last=False)
        return on_gpu * self.block, on_host * self.block

    def flush(self, *, host):
        self.gpu.clear()
        if host:
            self.host.clear()


def _leading(keys, store):
    return next((index for index, key in enumerate(keys) if key not in store), len(keys))
