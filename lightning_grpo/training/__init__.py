"""The parts of a step that `GRPOModule`'s hooks call: collecting, updating, logging, saving."""
