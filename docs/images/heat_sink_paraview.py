"""Draw the manual's ParaView picture: ``pvpython heat_sink_paraview.py heat_sink.vtu out.png``."""

import sys

from paraview import simple

half = simple.Clip(simple.OpenDataFile(sys.argv[1]))
half.ClipType.Origin, half.ClipType.Normal = [0, 0, 0], [0, -1, 0]
layout = simple.CreateLayout()
layout.SplitHorizontal(0, 0.5)
for place, name, colours in (1, "mean", "Viridis (matplotlib)"), (2, "std", "Cool to Warm"):
    view = simple.CreateRenderView(OrientationAxesVisibility=0, UseColorPaletteForBackground=0)
    view.Background = [1, 1, 1]
    simple.AssignViewToLayout(view, layout, place)
    shown = simple.Show(half, view)
    simple.ColorBy(shown, ("POINTS", name))
    shown.Ambient, shown.Diffuse = 0.3, 0.8
    scale = simple.GetColorTransferFunction(name)
    scale.ApplyPreset(colours, True)
    bar = simple.GetScalarBar(scale, view)
    bar.Title, bar.ComponentTitle, bar.RangeLabelFormat = name, "(deg C)", "%.2f"
    bar.TitleColor = bar.LabelColor = [0, 0, 0]
    bar.Orientation, bar.WindowLocation, bar.ScalarBarLength = "Horizontal", "Lower Center", 0.6
    simple.Render(view)
    view.CameraPosition, view.CameraFocalPoint = [36, -78, -24], [0, 8, 5]
    view.CameraViewUp = [0, 0, 1]
layout.SetSize(1300, 560)
simple.SaveScreenshot(sys.argv[2], layout, SeparatorWidth=0)
