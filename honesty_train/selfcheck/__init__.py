"""`honesty-train check`: what works on this machine, tried on small models that are made on the spot."""
