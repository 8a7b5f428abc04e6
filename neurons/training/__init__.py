"""Making a model better, and measuring it: one training loop, run alone, federated or inside a server.
Bits per byte on a corpus and multiple-choice accuracy live here too."""
