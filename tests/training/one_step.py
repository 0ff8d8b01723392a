"""Save one batch's gradients, and the prompt pool after some steps: alone, or as one of several processes."""

import sys

import torch

import workbench as wb
from workbench.core.distributed import get_rank_and_world_size, join_processes
from workbench.training import Recipe
from workbench.training.batches import StoredBatches
from workbench.training.train_step import TrainStep


def main(store, output_directory):
    join_processes(cpu := torch.device("cpu"))
    walks, recipe = wb.data.load(store), Recipe(steps=4, batch=(4, 2), frames=(5, 5), freeze_norm=True)
    network, source = (
        wb.models.build("vpnet-nano").network,
        StoredBatches(walks, walks.index["subject"].values, recipe, 0),
    )
    step = TrainStep(network, source, recipe, seed=0, device=cpu, precision="float32")
    step.compute_gradients(next(source.iter_batches(0, cpu)))
    gradients = torch.cat([weight.grad.flatten() for weight in step.module.parameters()])
    network.head.pool.usage.fill_(0.0011)  # so that restarts come within a few steps
    for index, batch in enumerate(source.iter_batches(0, cpu)):
        step.run(batch, index)
    rank, size = get_rank_and_world_size()
    torch.save({"gradients": gradients, **network.head.pool.state_dict()}, f"{output_directory}/{rank}-of-{size}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
