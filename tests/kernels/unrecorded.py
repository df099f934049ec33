"""Runs one of the Triton backend's paths on a call's real tensors, with nothing recorded."""

from fi_compat.kernels.common import language
from fi_compat.kernels.common.scratch import Scratch


def run(launch, given, config, scratch):
    with language.rehearsing() as launches:
        launch(given, scratch, config)
    for each in launches:
        each.replayable(given.out.device)((), language.current_stream(given.out.device))


class Unshared(Scratch):
    """Gives each tensor an allocation of its own, and keeps them all."""

    def __init__(self, like):
        self._like, self._kept = like, []

    def lasting(self, dtype, *shape):
        self._kept.append(self._like.new_empty(shape, dtype=dtype))
        return self._kept[-1]

    new = lasting

    def within(self, host):
        return self
