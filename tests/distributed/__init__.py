"""Tests of meshes, clusters and the compilation cache."""
