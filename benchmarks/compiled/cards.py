"""NVIDIA cards for which XLA can compile with JAX's CUDA plugin alone."""

import dataclasses
from typing import Any

import jax
from jax.experimental import topologies


@dataclasses.dataclass(frozen=True)
class Card:
    """The figures from a card's data sheet that XLA's heuristics read."""

    capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_memory: int
    l2_cache: int
    bytes_per_second: float


CARDS = {
    "H100": Card((9, 0), 132, 2048, 227 * 2**10, 50 * 2**20, 3.35e12),
    "T4": Card((7, 5), 40, 1024, 64 * 2**10, 4 * 2**20, 3.2e11),
}

# This is the text form of XLA's `GpuTargetConfigProto`.
_TARGET = """
platform_name: "CUDA"
device_description_str: "{name}"
dnn_version_info {{ major: 9 }}
gpu_device_info {{
  cuda_compute_capability {{
    major: {card.capability[0]} minor: {card.capability[1]}
  }}
  core_count: {card.multiprocessors}
  threads_per_core_limit: {card.threads_per_multiprocessor}
  shared_memory_per_core: {card.shared_memory}
  shared_memory_per_block_optin: {card.shared_memory}
  l2_cache_size: {card.l2_cache}
  memory_bandwidth: {card.bytes_per_second:.0f}
  device_memory_size: 68719476736
  clock_rate_ghz: 1.7
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  shared_memory_per_block: 49152
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
"""


def devices(name: str, count: int = 1) -> list[Any]:
    """Returns JAX devices that can be compiled for, but that run nothing."""
    jax.devices()  # JAX registers its plugins at the first use of a backend.
    topology = topologies.get_topology_desc(
        platform="cuda",
        target_config=_TARGET.format(name=name, card=CARDS[name]),
        topology=f"1x1x{count}",
    )
    return topology.devices
