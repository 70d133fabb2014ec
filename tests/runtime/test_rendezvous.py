"""Tests how the ranks and the network interface are determined from the environment."""

import os
from types import SimpleNamespace

import pytest
from torch import distributed

import packtrain
from packtrain.config.normalize import Topology
from packtrain.runtime.device import read_ranks
from packtrain.runtime.rendezvous import choose_interface_variables, select_interface
from tests import reference

CLUSTER = {"WORLD_SIZE": "16", "NUM_NODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
INTERFACES = {
    name: [SimpleNamespace(address=address) for address in addresses]
    for name, addresses in {
        "lo": ["127.0.0.1", "::1"],
        "eth0": ["192.0.2.20"],
        "ens1": ["02:00:00:00:00:01", "192.0.2.2", "fe80::2%ens1"],
    }.items()
}


@pytest.fixture
def environment(monkeypatch):
    """Provide a copy of the environment, because the code under test sets variables."""
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if "IFNAME" not in key})
    return os.environ


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Topology()),
        (CLUSTER, Topology()),
        (CLUSTER | {"LOCAL_WORLD_SIZE": "8", "RANK": ""}, Topology()),
        ({"RANK": "-1", "LOCAL_RANK": "-1", "WORLD_SIZE": "2"}, Topology()),
        (
            CLUSTER | {"RANK": "9", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "8"},
            Topology(world_size=16, local_world_size=8, rank=9, local_rank=1),
        ),
        (
            {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4", "LOCAL_SIZE": "2"},
            Topology(world_size=4, local_world_size=2),
        ),
    ],
)
def test_world_size_is_ignored_without_rank(variables, expected):
    assert Topology(**read_ranks(variables)) == expected


def test_cluster_variables_without_rank_use_single_process(config, environment):
    environment.update(CLUSTER)
    assert reference.read_run_record(packtrain.train(config, max_steps=1))["world_size"] == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "0", "WORLD_SIZE": "two"}, 'WORLD_SIZE is "two"'),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2, but WORLD_SIZE is 2"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": ""}, "MASTER_ADDR is not"),
    ],
)
def test_inconsistent_variables_are_reported(config, environment, variables, message):
    environment.update(variables)
    with pytest.raises(packtrain.UserError, match=message):
        packtrain.train(config)


@pytest.mark.parametrize(
    ("source_address", "variables", "expected"),
    [
        ("192.0.2.2", {}, {"GLOO_SOCKET_IFNAME": "ens1", "NCCL_SOCKET_IFNAME": "=ens1"}),
        ("fe80::2", {}, {"GLOO_SOCKET_IFNAME": "ens1", "NCCL_SOCKET_IFNAME": "=ens1"}),
        ("192.0.2.20", {"NCCL_SOCKET_IFNAME": "ib"}, {"GLOO_SOCKET_IFNAME": "eth0"}),
        ("192.0.2.2", {"GLOO_SOCKET_IFNAME": "eth0"}, {"NCCL_SOCKET_IFNAME": "=ens1"}),
        ("192.0.2.3", {}, {}),
    ],
)
def test_interface_matches_source_address_unless_overridden(source_address, variables, expected):
    assert choose_interface_variables(source_address, INTERFACES, variables) == expected


def test_ranks_route_to_address_resolved_by_last_rank(environment):
    store = distributed.HashStore()
    for rank, master_address in ((1, "localhost"), (0, "")):
        environment.update(MASTER_ADDR=master_address, MASTER_PORT="29500")
        select_interface(store, Topology(world_size=2, rank=rank))
        assert environment.pop("GLOO_SOCKET_IFNAME") in ("lo", "lo0")
