"""What a run of a plugin's cases needs beside the case engine."""
