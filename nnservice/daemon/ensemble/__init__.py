"""Ensembles: each step is an ordinary request, whose tensors lie in staging memory that the steps' workers share."""
