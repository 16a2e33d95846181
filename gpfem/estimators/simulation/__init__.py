"""The error of a whole simulation, from reruns with smaller steps and on finer meshes."""
