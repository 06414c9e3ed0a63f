"""From a graph to its parts: folding, fusions, banding, pipelines and the partition, in order."""
