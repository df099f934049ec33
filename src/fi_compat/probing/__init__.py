"""The parts of the probe. They read files and execute nothing."""
