"""The model: loading, the hidden-state hook, the chunked head, row layouts, vision inputs and sharding."""
