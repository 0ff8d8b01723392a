"""The gait energy image (Han and Bhanu, 2006)."""

from torch import Tensor, nn

from workbench.models.layers import crop_sides


class EnergyImage(nn.Module):
    """The mean silhouette, as one part. There is nothing to train."""

    def forward(self, clips: Tensor) -> Tensor:
        return crop_sides(clips).mean(1).flatten(1).unsqueeze(1)
