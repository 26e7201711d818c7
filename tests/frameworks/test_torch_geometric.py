import pytest
import torch
from torch.nn.functional import cross_entropy
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader, NodeLoader
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.utils import k_hop_subgraph

from tests.frameworks.support import LOADING, fit, two_epochs

FEATURES = 1024  # so that a batch's features pass 1 MiB


def graph(nodes, labels=1):
    edges = torch.randint(nodes, (2, 8 * nodes))
    return Data(x=torch.randn(nodes, FEATURES), edge_index=edges, y=torch.randint(4, (labels,)))


def graphs():
    return [graph(30 + number) for number in range(32)]


def classify_graphs(model, batch):
    assert batch.num_graphs == len(batch.to_data_list()) == 8
    return cross_entropy(global_mean_pool(model(batch.x, batch.edge_index), batch.batch), batch.y)


def test_pygs_own_loader(patched):
    def train(_):
        return fit(GCNConv(FEATURES, 4), two_epochs(DataLoader(graphs(), shuffle=True, **LOADING)), classify_graphs)

    patched.assert_same_losses(train, steps=8)


def test_a_loader_of_the_users(both_ways):
    def train(cls):
        loader = cls(graphs(), shuffle=True, collate_fn=Batch.from_data_list, **LOADING)
        return fit(GCNConv(FEATURES, 4), two_epochs(loader), classify_graphs)

    both_ways.assert_same_losses(train, steps=8)


def test_heterogeneous_batches(patched):
    def load(_):
        dataset = [HeteroData() for _ in range(16)]
        for data in dataset:
            data["user"].x, data["item"].x = torch.randn(3, 8), torch.randn(5, 4)
            data["user", "buys", "item"].edge_index = torch.randint(3, (2, 6))
        return list(DataLoader(dataset, shuffle=True, **LOADING))

    for expected, actual in zip(*patched.run(load)):
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual.to_dict(), expected.to_dict(), rtol=0, atol=0)
        torch.testing.assert_close(actual[7].to_dict(), expected[7].to_dict(), rtol=0, atol=0)
    patched.assert_carried(2)


class TwoHops(BaseSampler):
    """NeighborLoader is NodeLoader with a sampler that needs a compiled extension. This one needs none."""

    def __init__(self, data):
        self.data = data

    def sample_from_nodes(self, index, **_):
        edges = self.data.edge_index[:, torch.rand(self.data.num_edges) < 0.9]
        nodes, (row, col), _, _ = k_hop_subgraph(index.node, 2, edges, True, self.data.num_nodes)
        return SamplerOutput(node=nodes, row=row, col=col, edge=None, metadata=(index.input_id, index.time))

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError


@pytest.mark.parametrize("persistent", [False, True], ids=["fresh", "persistent"])
@pytest.mark.parametrize("filter_per_worker", [False, True], ids=["wrapped-iterator", "filter-in-worker"])
def test_node_loader(patched, filter_per_worker, persistent):
    def train(_):
        data = graph(1000, labels=1000)
        loader = NodeLoader(
            data,
            TwoHops(data),
            input_nodes=torch.arange(32),
            filter_per_worker=filter_per_worker,
            shuffle=True,
            persistent_workers=persistent,
            **LOADING,
        )
        return fit(GCNConv(FEATURES, 4), two_epochs(loader), lambda m, b: cross_entropy(m(b.x, b.edge_index), b.y))

    patched.assert_same_losses(train, steps=8)
