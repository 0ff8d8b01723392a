"""Speed against stated baselines, and the accuracy figures in the docs. Run with ``make bench``."""
