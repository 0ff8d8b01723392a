"""Looking inside: traces and sweeps, prompt statistics, attribution, projection and tables."""
