// A finned aluminium heat sink on a silicon chip, in millimetres.
// Volumes "chip" and "sink" share their contact face; surface "air" is the sink's exposed faces.
// To rebuild heat_sink.msh:  gmsh -3 heat_sink.geo

SetFactory("OpenCASCADE");

width = 40;  base = 4;                  // the square base, from z = 0 upwards
fins = 6;  fin = 2;  height = 16;       // the fins' number, thickness and height
chip = 12;  die = 1.5;                  // the chip's side and thickness, under the base

Box(1) = {-chip / 2, -chip / 2, -die, chip, chip, die};
Box(2) = {-width / 2, -width / 2, 0, width, width, base};
// Each fin is two slabs, so that it is at least two cells thick.
For i In {0 : fins - 1}
  For half In {0 : 1}
    x = -width / 2 + i * (width - fin) / (fins - 1) + half * fin / 2;
    Box(3 + 2 * i + half) = {x, -width / 2, base, fin / 2, width, height};
  EndFor
EndFor
BooleanFragments{Volume{:}; Delete;}{}

sink() = {2 : 2 + 2 * fins};
air() = Abs(CombinedBoundary{Volume{sink()};});
air() -= Abs(Boundary{Volume{1};});
Physical Volume("chip") = {1};
Physical Volume("sink") = {sink()};
Physical Surface("air") = {air()};

// Finer cells in and around the chip, where the heat flux is greatest.
Field[1] = Box;
Field[1].XMin = -chip / 2;  Field[1].XMax = chip / 2;
Field[1].YMin = -chip / 2;  Field[1].YMax = chip / 2;
Field[1].ZMin = -die;       Field[1].ZMax = 0;
Field[1].VIn = 0.6;  Field[1].VOut = 1.15;  Field[1].Thickness = 4;
Background Field = 1;

Mesh.MshFileVersion = 4.1;
Mesh.Binary = 1;
