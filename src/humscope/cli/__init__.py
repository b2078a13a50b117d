"""The `humscope` command."""
