"""Several devices and hosts: the mesh, the cluster, and what its processes agree on."""
