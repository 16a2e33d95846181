"""Reading, refining and searching meshes."""
