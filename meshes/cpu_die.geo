// A six-core CPU die seen from above, in millimetres, after Pförtner et al., section 3.2.
// Surfaces "core0" to "core5" are the cores and "uncore" is the rest; curve "edge" is the outline.
// To rebuild cpu_die.msh:  gmsh -2 cpu_die.geo

SetFactory("OpenCASCADE");

width = 16.28;  height = 9.19;                  // the die
across = 2.5;  along = 3.6;  margin = 0.4;      // a core, and its distance from the long sides

For row In {0 : 1}
  For column In {0 : 2}
    y = margin + row * (height - 2 * margin - along);
    Rectangle(1 + 3 * row + column) = {1.95 + 2.85 * column, y, 0, across, along};
  EndFor
EndFor
Rectangle(7) = {0, 0, 0, width, height};
BooleanFragments{Surface{:}; Delete;}{}

For i In {0 : 5}
  Physical Surface(Sprintf("core%g", i)) = {1 + i};
EndFor
rest() = Surface{:};
rest() -= {1 : 6};
Physical Surface("uncore") = {rest()};
Physical Curve("edge") = {Abs(CombinedBoundary{Surface{:};})};

Mesh.MeshSizeMax = 0.6;
Mesh.MshFileVersion = 4.1;
