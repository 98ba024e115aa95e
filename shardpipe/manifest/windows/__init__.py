"""Windows: parts of members as samples. To all that lies above, they are another manifest.

stored    what a manifest keeps of them: each window's bounds, or the lists that `index` found
cuts      where files are cut: as listed, at regular steps, or into tiles
tables    such lists, from the rows of a table
shapes    the shapes that the clips would have if they were really cut
manifest  `WindowManifest`, which repeats a manifest's samples, once for each of their windows
"""
