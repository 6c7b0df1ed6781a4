import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
SCRIPT = Path(__file__).parents[1] / "support" / "compile_kernels.py"
LEAST_SHARED_MEMORY = 99 << 10  # of a block, on sm89 and sm120


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90, 120])
def test_the_kernels_compile_with_tensor_cores_and_without_spills(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    usage = json.loads(subprocess.check_output([sys.executable, SCRIPT, str(capability)], env=environment))
    assert len(usage) == 5
    for layer, kernels in usage.items():
        assert [(kernel["stack"], kernel["local"]) for kernel in kernels] == [(0, 0)] * 2, layer
        assert max(kernel["shared"] for kernel in kernels) <= LEAST_SHARED_MEMORY, layer
        assert kernels[0]["tensor_cores"] == ("float32" not in layer), layer  # they would round float32
