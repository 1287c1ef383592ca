"""Several devices give the result of one."""

import json

import pytest

from benchmarks.steppers import device_name
from integration_tests import distributed
from integration_tests import processes
from tests.helpers import BACKEND
from tests.helpers import assert_close

# Rounding noise can tip an entry of 8-bit state into the next code.
TOLERANCES = {"everything": 1e-3, "sfp8": 1e-2, "others": 1e-3}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def environment(local_devices):
    return LOOPBACK | {"JAX_NUM_CPU_DEVICES": str(local_devices)}


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_device")
    with pytest.warns(UserWarning, match="skipped 1 step"):
        results = {
            name: distributed.run_scenario(
                distributed.OneDevice(),
                name,
                save=folder / f"{name}.weights.h5",
            )
            for name in distributed.SCENARIOS
        }
    return results, folder / "everything.weights.h5"


def on(*backends):
    return pytest.mark.backend(*backends)


@pytest.mark.parametrize(
    ("kind", "process_count", "local_devices"),
    [
        pytest.param("data", 1, 4, marks=on("jax", "tensorflow")),
        pytest.param("model", 1, 4, marks=on("jax")),
        ("data", 2, 1),
        pytest.param("model", 2, 1, marks=on("torch")),
        pytest.param("data", 4, 1, marks=on("torch")),
    ],
)
def test_equals_one_device(
    kind, process_count, local_devices, one_device, tmp_path
):
    truth, checkpoint = one_device
    has_four = process_count * local_devices == 4
    if has_four:
        (tmp_path / "one.weights.h5").write_bytes(checkpoint.read_bytes())
    ports = processes.free_ports(process_count) if process_count > 1 else []
    shared = {
        "folder": str(tmp_path),
        "kind": kind,
        "ports": ports,
        "local_devices": local_devices,
    }
    # One case has new processes, whose sets differ in their order.
    is_new = (kind, process_count) == ("data", 2)
    (processes.run_together if is_new else processes.run_forked)(
        [
            (
                [
                    "-m",
                    distributed.__name__,
                    json.dumps(shared | {"rank": rank}),
                ],
                environment(local_devices),
            )
            for rank in range(process_count)
        ]
    )
    ranks = [
        json.loads((tmp_path / f"{r}.json").read_text())
        for r in range(process_count)
    ]
    for name, result in ranks[0].items():
        scenario = "everything" if name == "resumed" else name
        assert_close(
            result["updates"], truth[scenario]["updates"], TOLERANCES[scenario]
        )
        assert len({h for rank in ranks for h in rank[name]["hashes"]}) == 1
        assert (result["skipped"], result["misplaced"]) == (1, [])
        assert result["has_rows"] == (
            kind == "data" and scenario != "everything"
        )
        shared = f"between {process_count * local_devices} devices"
        assert (shared in result["fast_path"]) == (name != "others")

    if has_four:
        assert "resumed" in ranks[0]
        saved = tmp_path / "everything_0.weights.h5"
        resumed = distributed.run_scenario(
            distributed.OneDevice(), "everything", saved
        )
        assert_close(resumed["updates"], truth["everything"]["updates"], 1e-3)


@on("jax")
def test_a_mesh_with_explicit_axes():
    processes.run_forked([(["-m", "integration_tests.explicit_mesh"], {})])


@on("torch")
def test_two_ranks_keep_the_gpu_s_kernels():
    (port,) = processes.free_ports(1)
    settings = environment(1) | {
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
    }
    # Triton and CUDA read these at import. Without a GPU they hold already.
    is_cpu = device_name() == "CPU"
    (processes.run_forked if is_cpu else processes.run_together)(
        (["-m", "integration_tests.gpu_ranks", rank, port], settings)
        for rank in range(2)
    )


def test_four_devices_share_the_work_and_skip_together():
    ports = processes.free_ports(4) if BACKEND == "torch" else []
    processes.run_forked(
        [
            (
                ["-m", "integration_tests.shared_work", rank, *ports],
                environment(4),
            )
            for rank in range(len(ports) or 1)
        ]
    )
