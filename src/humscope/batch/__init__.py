"""Batch checks of any number of recordings, on all cores or on a cluster, with a resumable table."""
