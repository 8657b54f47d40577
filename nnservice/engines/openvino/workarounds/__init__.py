"""Faults of OpenVINO, and the changes to a graph that avoid them. Each says which input shows its fault."""
