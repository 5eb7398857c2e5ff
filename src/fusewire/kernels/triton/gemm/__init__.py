"""Matrix products: one main loop, and its epilogues."""
