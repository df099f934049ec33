import os

import pytest

from tests.checkpoints import peak


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
@pytest.mark.parametrize(("stored_as", "layout"), [("FP8", "separate"), ("bf16", "transposed")])
def test_loading_a_share_peaks_within_two_and_a_half_times_its_size(stored_as, layout, tmp_path):
    peak.write(tmp_path, (16, 2048, 1024), stored_as, layout)
    size, grown = peak.measure(tmp_path, tp_rank=1, tp_size=4)
    (tmp_path / "model.safetensors").unlink()
    assert 0.9 * size < grown <= 2.5 * size
