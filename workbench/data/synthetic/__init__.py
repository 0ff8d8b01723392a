"""Synthetic walkers, batched in torch: sample parameters, pose, project, rasterize, corrupt and align.

No step synchronizes with the host, so a GPU renders new subjects for every training batch.
Axes are forward, left, up. Lengths are fractions of stature, and angles are in degrees.
"""
