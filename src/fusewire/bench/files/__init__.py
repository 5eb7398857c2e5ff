"""Reading what users write: case manifests and tables of shapes."""
