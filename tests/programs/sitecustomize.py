"""Python imports this into the programs that tests start. It saves each about two seconds."""

import atexit
import gc

# The collector would walk torch's objects again and again as they are imported, and at the end.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
