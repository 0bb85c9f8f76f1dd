import weakref

import pytest
import torch

from loraworks.memory.exhaustion import unless_out_of_memory
from loraworks.memory.host import free_memory


@pytest.mark.parametrize(
    ("membership", "mount", "names", "unlimited"),
    [
        ("0::/pod/job", ".", ("memory.max", "memory.current", "inactive_file"), "max"),
        ("3:cpu:/x\n4:memory:/pod/job", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"), str(2**63)),
    ],
)
def test_the_tightest_cgroup_counts_with_inactive_files_as_free(tmp_path, membership, mount, names, unlimited):
    for group, limit in (("pod", "5000"), ("pod/job", unlimited)):
        (folder := tmp_path / mount / group).mkdir(parents=True)
        (folder / names[0]).write_text(limit)
        (folder / names[1]).write_text("3000")
        (folder / "memory.stat").write_text(f"anon 1\n{names[2]} 700\n")
    (tmp_path / "cgroup").write_text(membership)
    assert free_memory(tmp_path, tmp_path / "cgroup") == 2700


def test_running_out_lets_go_of_the_tensors_and_hides_no_other_error():
    held = []

    def work():
        activations = torch.ones(4)
        held.append(weakref.ref(activations))
        return torch.empty(2**60, dtype=torch.uint8)

    assert unless_out_of_memory(work) is None
    assert held[0]() is None
    with pytest.raises(RuntimeError, match="size"):
        unless_out_of_memory(lambda: torch.ones(2) @ torch.ones(3))
