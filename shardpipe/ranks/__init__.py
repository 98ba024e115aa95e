"""How the ranks of `index`, `precompute`, `pack` and `Writer` work together.

They need no process group, and talk only through the folder that they write to.

launch   which rank this process is, and which tasks are its share
life     showing the others that a rank is alive, and waiting for as long as they are
sharing  tasks that any rank can do, so that the living take over from the dead
meeting  work that only its own rank can do, so that all must report
"""
