"""The audio sources of a monitor: microphones, network streams, directories and files."""
