"""Extract silhouette sequences from videos: decoding, segmentation, tracking and quality checks."""
