"""How a run is set up, apart from its cells: the site file and the command line."""
