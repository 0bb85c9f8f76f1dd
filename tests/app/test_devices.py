"""Reading devices. For cards that this machine lacks, NVML's answers are stood in for."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from app.store.devices import environment_for, find_devices

GIB = 2**30


@pytest.fixture
def two_cards(monkeypatch):
    """The second is split, with one of its three slots empty."""

    def unsupported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": lambda index: ["GPU-aaaa", "GPU-bbbb"][index],
        "DeviceGetUUID": lambda handle: handle,
        "DeviceGetName": lambda handle: "A card",
        "DeviceGetMigMode": lambda handle: [1, 1] if handle == "GPU-bbbb" else unsupported(),
        "DeviceGetMaxMigDeviceCount": lambda handle: 3,
        "DeviceGetMigDeviceHandleByIndex": lambda handle, index: (
            unsupported() if index == 1 else f"MIG-{index}"
        ),
        "DeviceGetMemoryInfo": lambda handle: SimpleNamespace(
            total=(80 if "GPU" in handle else 10) * GIB, used=1
        ),
        "DeviceGetUtilizationRates": lambda handle: (
            SimpleNamespace(gpu=50) if "GPU" in handle else unsupported()
        ),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_whole_cards_and_mig_instances_are_devices(two_cards):
    *gpus, cpu = find_devices("w", 40 * GIB)
    assert [(d.uuid, d.memory_bytes // GIB, d.utilization, d.mig) for d in gpus] == [
        ("GPU-aaaa", 40, 0.5, False),
        ("MIG-0", 10, None, True),
        ("MIG-2", 10, None, True),
    ]
    assert environment_for([cpu]) == {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("visible", "uuids"), [("", ""), ("-1", ""), ("1", "MIG-0,MIG-2"), ("GPU-aa, MIG-2", "GPU-aaaa,MIG-2")]
)
def test_only_visible_devices_are_offered(two_cards, monkeypatch, visible, uuids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert environment_for(find_devices("w", None))["CUDA_VISIBLE_DEVICES"] == uuids


def test_the_real_devices_are_those_that_torch_sees():
    found = [device for device in find_devices("w", None) if device.kind == "cuda"]
    assert len(found) == torch.cuda.device_count()
