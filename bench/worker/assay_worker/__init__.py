"""The part of assay-worker that is Python."""
